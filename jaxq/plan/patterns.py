"""How a pattern names modules."""

import fnmatch
import re
from collections.abc import Collection, Iterable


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


def which_members(some: Collection[str], whole: Collection[str]) -> str:
    """Such as " in layers 0, 3", for some of one family's names. It is empty if they have every number."""
    words, ours, all_ = next(iter(whole)).split("."), _parts_by_place(some), _parts_by_place(whole)
    return "".join(
        f" in {repr(word)[1:-1]} {', '.join(sorted(numbers, key=lambda each: (len(each), each)))}"
        for word, numbers, every in zip(words, ours[1:], all_[1:], strict=False)
        if numbers != every
    )


def _parts_by_place(names: Iterable[str]) -> list[set[str]]:
    return [set(parts) for parts in zip(*(name.split(".") for name in names), strict=True)]
