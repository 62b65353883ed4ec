"""How a pattern names modules."""

import fnmatch
import re
from collections.abc import Iterable


def is_skipped(module: str, skip: str | Iterable[str]) -> bool:
    """Whether some whole parts of a dotted name match an entry of `skip`, which may be a glob.

    A glob stays within as many parts as it has, so that `*norm*` does not reach from one module into another.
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
