"""What an op family tells the dispatcher about a kernel."""

import dataclasses
from collections.abc import Callable
from typing import Self

PDL_PREFIX = "jaxq_pdl_"  # Of a kernel that itself waits for the one before it, and so may be launched early.


def _no_objection(*_args: object, **_options: object) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Three functions of the reference's arguments.

    Attributes:
        run: The kernel. It also takes `device`.
        cannot_run: Why it does not support these arguments, or None. It takes `device` too.
        is_slower: Why the next back end would be faster for them, or None.
    """

    run: Callable[..., object]
    cannot_run: Callable[..., str | None] = _no_objection
    is_slower: Callable[..., str | None] = _no_objection

    @classmethod
    def chosen_by(cls, choose: Callable[..., "Kernel"]) -> Self:
        """Whichever of several kernels `choose` picks for the positional arguments."""
        return cls(
            lambda *args, **options: choose(*args).run(*args, **options),
            lambda *args, **options: choose(*args).cannot_run(*args, **options),
            lambda *args, **options: choose(*args).is_slower(*args, **options),
        )
