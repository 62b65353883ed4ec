"""The Python examples in the docstrings of public names run. They share a process, to import the frameworks once."""

import jax
import jax.numpy as jnp
import pytest
import torch

import jaxq
import torch_bridge
from tests.manual.names import docstrings
from tests.manual.pages import examples_in

EXAMPLES = {name: examples for name, text in docstrings().items() if (examples := examples_in(text))}


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imported = {"jax": jax, "jnp": jnp, "jaxq": jaxq, "torch": torch, "torch_bridge": torch_bridge}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # As a user has them.
        exec(compile("\n".join(EXAMPLES[name]), f"the example of {name}", "exec"), {"__name__": "example", **imported})
