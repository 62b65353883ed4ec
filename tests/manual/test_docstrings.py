"""Every public name is in the API's pages, and the Python examples in its docstring run."""

import re

import jax
import jax.numpy as jnp
import pytest
import torch

import jaxq
import torch_bridge
from tests.manual.names import docstrings, public_values
from tests.manual.pages import PAGES, examples_in

EXAMPLES = {name: examples for name, text in docstrings().items() if (examples := examples_in(text))}


def test_the_api_pages_have_each_public_name_once():
    assert sorted(re.findall(r"^::: (.*)", "".join(PAGES.values()), re.M)) == sorted(public_values())


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, run_examples):
    run_examples(name, EXAMPLES[name], jax=jax, jnp=jnp, jaxq=jaxq, torch=torch, torch_bridge=torch_bridge)
