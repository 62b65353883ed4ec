"""What every race against a peer shares."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from benchmarks.clock import capture, race_graphs
from benchmarks.measurement import ROUNDS, require

BLOCKS_MANY, BLOCKS_FEW = "beside DeepGEMM, 4096 rows", "beside DeepGEMM, 64 and 128 rows"
GROUPED = "beside DeepGEMM, grouped"
NVFP4_SOME, NVFP4_OTHER = "beside Marlin, 32 and 64 rows", "beside Marlin, 1, 16 and 256 rows"
EXPERTS = "beside Marlin and triton_kernels, MXFP4 experts"
OURS = "jaxq"

Call = Callable[[], Tensor]


def race_calls(work: str, sides: Mapping[str, Sequence[Call]], want: Tensor, tolerance: float) -> dict[str, float]:
    """One call's share of each side's graph, in microseconds. Each call must have a copy of the weights to itself."""
    graphs = {name: _checked(f"{name} at {work}", calls, want, tolerance) for name, calls in sides.items()}
    return {name: time / len(sides[name]) for name, time in race_graphs(graphs, ROUNDS).items()}


def _checked(work: str, calls: Sequence[Call], want: Tensor, tolerance: float) -> torch.cuda.CUDAGraph:
    graph, results = capture(lambda: [call() for call in calls])
    for got in results:
        error = float((got - want).norm() / want.norm())
        require(error <= tolerance, f"{work}, off by {error:.2g},")
    return graph
