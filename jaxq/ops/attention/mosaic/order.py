"""The order of the keys in a tile of scores.

Of each 8 columns of an accumulator, a thread holds 2. But an FP8 operand needs runs of 4 neighbouring keys in each
thread, and a block is rounded cheaply only if one thread holds a run of 16. Attention does not mind the order of its
keys, so their cast deals them out: the keys that land in a thread's columns are neighbours, with no shuffle.
"""

import jax

from jaxq.gpu.mosaic.fragments import QUAD

AS_GIVEN, FOR_FP8, FOR_BLOCKS = 2, 4, 16  # The run of neighbouring keys that a thread holds.


def dealt(keys: jax.Array, run: int) -> jax.Array:
    """The rows of a matrix, in the order of the accumulator's columns."""
    return keys.reshape(-1, QUAD, run // 2, 2, keys.shape[1]).transpose(0, 2, 1, 3, 4).reshape(keys.shape)


def gathered(keys: jax.Array, run: int) -> jax.Array:
    """The inverse."""
    return keys.reshape(-1, run // 2, QUAD, 2, keys.shape[1]).transpose(0, 2, 1, 3, 4).reshape(keys.shape)


def key_of(register: int, run: int) -> int:
    """That of a register of the accumulator, beyond the thread's first key."""
    index = register // 4 * 2 + register % 2
    return index // run * QUAD * run + index % run
