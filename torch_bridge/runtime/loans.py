"""Lets Python exit while XLA still holds tensors.

One of XLA's own threads may be the last to let go of a tensor, even after its result is ready, and torch then takes the
GIL. If Python begins to finalize while that thread waits, it is killed inside a destructor, which aborts the process.
"""

import atexit
import time
import weakref

import torch

_HANDOVER_SECONDS = 0.02

_lent: weakref.WeakSet[torch.Tensor] = weakref.WeakSet()
_capsules: list[object] = []


def lend(t: torch.Tensor) -> torch.Tensor:
    """Call it on the very tensor that goes to XLA through DLPack."""
    _lent.add(t)
    return t


@atexit.register
def _outlast_xla() -> None:
    # Torch needs the GIL only for the last reference from C++, and a capsule is one more.
    _capsules.extend(map(torch.utils.dlpack.to_dlpack, _lent))
    time.sleep(_HANDOVER_SECONDS)  # For a thread that is already waiting.
