"""The epilogue of every product: scale, bias, cast and store.

`Epilogue` does the first three. Results then leave in one of three ways:

    TmaEpilogue          through shared memory, while the next tile is summed; for whole `wgmma` accumulators
    RegisterEpilogue     straight from each thread's registers; for any fragment, and for rows that end inside a tile
    InterpretedEpilogue  row by row, for the interpreter, which cannot run that PTX

The last two can also add a residual or apply SwiGLU, as `joins` defines them.
"""

from jaxq.gpu.mosaic.epilogue.base import Epilogue, Factors
from jaxq.gpu.mosaic.epilogue.interpreted import InterpretedEpilogue
from jaxq.gpu.mosaic.epilogue.registers import Fragment, RegisterEpilogue
from jaxq.gpu.mosaic.epilogue.tma import TmaEpilogue

__all__ = ["Epilogue", "Factors", "Fragment", "InterpretedEpilogue", "RegisterEpilogue", "TmaEpilogue"]
