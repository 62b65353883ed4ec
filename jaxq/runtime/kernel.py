"""What an op family tells the dispatcher about a kernel."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Self

from jaxq.runtime.device import Device

PDL_PREFIX = "jaxq_pdl_"  # Of a kernel that itself waits for the one before it, and so may be launched early.


def _no_objection(*_args: object, **_options: object) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The first three are functions of the reference's arguments, and of `device`.

    Attributes:
        run: The kernel.
        cannot_run: Why it does not support these arguments, or None.
        yields_to_triton: Why Triton's kernel, where that can run, is the better one for them, or None.
        cannot_run_on: Why it cannot run on a device, in place of its back end's usual rule.
        takes_extent: Whether `run` has that keyword, with which it skips padding.
    """

    run: Callable[..., object]
    cannot_run: Callable[..., str | None] = _no_objection
    yields_to_triton: Callable[..., str | None] = _no_objection
    cannot_run_on: Callable[[Device], str | None] | None = None
    takes_extent: bool = False

    @classmethod
    def chosen_by(cls, choose: Callable[..., "Kernel"], *, takes_extent: bool = False) -> Self:
        """Whichever of several kernels `choose` picks for the positional arguments."""
        return cls(
            lambda *args, **options: choose(*args).run(*args, **options),
            lambda *args, **options: choose(*args).cannot_run(*args, **options),
            lambda *args, **options: choose(*args).yields_to_triton(*args, **options),
            takes_extent=takes_extent,
        )


Kernels = Mapping[Callable[..., object], Kernel]  # By the reference function that each stands in for.
