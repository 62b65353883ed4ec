"""What a back end tells the dispatcher about a kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any


def _no_objection(*_args: Any, **_options: Any) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Three functions of the reference's arguments.

    Attributes:
        run: The kernel. It also takes `device`.
        cannot_run: Why it does not support these arguments, or None. It takes `device` too.
        is_slower: Why the next back end would be faster for them, or None.
    """

    run: Callable[..., Any]
    cannot_run: Callable[..., str | None] = _no_objection
    is_slower: Callable[..., str | None] = _no_objection
