"""A program written against one release must work with the next, so `public_names.txt` pins what it can use.

After adding a name or an optional argument: `python -m tests.test_public_names > tests/public_names.txt`.
"""

import ast
import difflib
import enum
import importlib
import inspect
import pathlib

import pytest
import typer.main

from jaxq import cli
from jaxq.runtime import pickles

PINNED = pathlib.Path(__file__).with_name("public_names.txt")
COMMAND = "the jaxq command"
# Each part, and the library that it needs.
PARTS = {
    "jaxq": "jax",
    "jaxq.calibration": "jax",
    "jaxq.models": "jax",
    "jaxq.plan": "jax",
    "jaxq.tile": "jax",
    "jaxq.training": "jax",
    "jaxq.nnx": "flax",
    "torch_bridge": "torch",
    "torch_bridge.huggingface.config": "transformers",  # For `JaxqConfig`, which `torch_bridge` imports on demand.
    "torch_bridge.huggingface.callback": "transformers",  # Likewise.
    "torch_bridge.huggingface.cache": "transformers",
    **{f"torch_bridge.compat{name}": "torch" for name in ("", ".dspark", ".fp8_mm", ".nvfp4", ".wo_a_w8")},
    COMMAND: "typer",
}
PUBLIC_DESPITE_UNDERSCORES = {"_wo_a_view", "_patch_kernels", "__call__", "__getitem__", "__iter__", "__len__"}


@pytest.mark.parametrize("part", PARTS)
def test_the_public_names_are_as_pinned(part):
    pytest.importorskip(PARTS[part])
    sections = [each.splitlines() for each in PINNED.read_text().split("\n\n")]
    pinned = next((lines for lines in sections if lines[0] == f"[{part}]"), [])
    if changes := "\n".join(difflib.unified_diff(pinned, describe(part), PINNED.name, "the code", n=1, lineterm="")):
        pytest.fail(f"{changes}\n\n{__doc__}", pytrace=False)


def describe(part):
    return [f"[{part}]", *(command_lines() if part == COMMAND else module_lines(importlib.import_module(part)))]


def is_public(name):
    return not name.startswith("_") or name in PUBLIC_DESPITE_UNDERSCORES


def is_ours(value):
    return value.__module__.partition(".")[0] in ("jaxq", "torch_bridge")


def defining_module(value):
    return pickles.defined_in.get(value, value.__module__)


def public_names(module):
    defined = [
        name
        for name, value in vars(module).items()
        if (inspect.isfunction(value) or inspect.isclass(value)) and defining_module(value) == module.__name__
    ]
    return sorted(filter(is_public, getattr(module, "__all__", defined)))


def module_lines(module):
    for name in public_names(module):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield f"module {name}"
        elif inspect.isclass(value):
            yield from class_lines(name, value)
        else:
            yield name + (signature(value) if callable(value) else "")


def class_lines(name, cls):
    """Only what our own source defines, since what a library's base class adds depends on its version."""
    ours = list(filter(is_ours, cls.__mro__))
    base = next(each for each in cls.__mro__ if each not in ours)
    yield f"class {name}" + (
        "" if base is object else f" extends {base.__name__}, of {base.__module__.partition('.')[0]}"
    )
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value!r}" for each in cls)
        return
    if constructor := next((key for each in ours for key in ("__init__", "__new__") if key in vars(each)), None):
        yield name + signature(getattr(cls, constructor), skip=1)
    for member in sorted(filter(is_public, {member for each in ours for member in members(each)})):
        value = inspect.getattr_static(cls, member, None)
        if isinstance(value, classmethod | staticmethod):
            yield f"{name}.{member}{signature(getattr(cls, member))}"
        else:
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def members(cls):
    """Methods, properties, fields, and whatever is assigned to `self`."""
    source = inspect.getsource(importlib.import_module(defining_module(cls)))
    [definition] = (node for node in ast.parse(source).body if getattr(node, "name", None) == cls.__name__)
    for node in definition.body:
        match node:
            case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                yield name
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def signature(function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def command_lines():
    for name, command in sorted(typer.main.get_command(cli.app).commands.items()):
        yield name
        declared = inspect.signature(command.callback).parameters
        for each in command.params:
            if each.param_type_name == "argument":
                usage = each.name.upper()
            else:
                usage = "/".join(each.opts + each.secondary_opts) + ("" if each.is_flag else " VALUE")
            repeats = "..." if each.multiple or each.nargs != 1 else ""
            yield f"{name} {usage}{repeats}" + ("" if each.required else f" = {declared[each.name].default!r}")


if __name__ == "__main__":
    print("\n\n".join("\n".join(describe(part)) for part in PARTS))
