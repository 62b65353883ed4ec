"""How a pattern names modules."""

import fnmatch
import re
from collections.abc import Iterable


def is_skipped(module: str, skip: str | Iterable[str]) -> bool:
    """Tells whether a module's name matches a pattern, as `skip` and a mapping of formats match it.

    A pattern must match whole parts of the dotted name. A glob stays within as many parts as it has, so `*norm*` does
    not reach from one module into another.

    Args:
        module: A dotted name.
        skip: One pattern, or several.

    Example:
        ```python
        assert jaxq.is_skipped("model.layers.0.mlp.up_proj", ["layers.0", "*head"])
        assert not jaxq.is_skipped("model.layers.0.mlp.up_proj", "up")
        ```
    """
    parts = module.split(".")
    return any(
        fnmatch.fnmatchcase(".".join(parts[start : start + pattern.count(".") + 1]), pattern)
        for pattern in ([skip] if isinstance(skip, str) else skip)
        for start in range(len(parts))
    )


def ends_with(module: str, pattern: str) -> bool:
    """`is_skipped` for the last parts of the name alone."""
    return is_skipped(".".join(module.split(".")[-pattern.count(".") - 1 :]), pattern)


def family(name: str) -> str:
    """The same for every layer and expert."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
