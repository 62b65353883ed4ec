"""The public names, as a user spells them."""

import importlib
import inspect

from tests.test_public_names import COMMAND, PARTS, is_ours, is_public, public_names

# `torch_bridge` imports these on demand, so its `__all__` leaves them out.
ON_DEMAND = ("DelayedScalingCallback", "JaxqConfig", "PackedCache")
MODULES = [part for part in PARTS if part != COMMAND and not part.startswith("torch_bridge.huggingface")]


def public_values():
    """Each function, class and constant of a public module."""
    values = {}
    for module in map(importlib.import_module, MODULES):
        for name in [*public_names(module), *(ON_DEMAND if module.__name__ == "torch_bridge" else ())]:
            if not inspect.ismodule(value := getattr(module, name)):
                values[f"{module.__name__}.{name}"] = value
    return values


def docstrings():
    """Those of the public modules, of their functions and classes, and of the members that our source defines."""
    values = {name: importlib.import_module(name) for name in MODULES} | public_values()
    for name, value in list(values.items()):
        if inspect.isclass(value):
            members = {member for base in value.__mro__ if is_ours(base) for member in vars(base)}
            values |= {f"{name}.{each}": getattr(value, each) for each in sorted(filter(is_public, members))}
    return {name: inspect.cleandoc(value.__doc__ or "") for name, value in values.items()}
