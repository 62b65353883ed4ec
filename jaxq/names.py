"""Which modules a conversion leaves alone."""

import fnmatch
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
