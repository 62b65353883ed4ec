"""One folder for each family of ops.

api.py        the public functions: they check arguments, label axes for `over_shards`, and call `Target.run`
reference.py  each step's definition in jax.numpy, which is also the "xla" back end
gradient.py   the unrounded functions that give the derivatives
triton        kernels that stand in for functions of `reference`, listed in `KERNELS`
mosaic        the same for Mosaic GPU
"""
