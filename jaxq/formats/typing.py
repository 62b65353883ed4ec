"""The types that Python cannot spell."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any  # Arrays, or what stands for them, in any containers that JAX knows.
AnyArray: TypeAlias = Any  # Of JAX, of NumPy or, in the bridge, of torch; or only its shape and type.
Memory: TypeAlias = Any  # An array outside a kernel, and a ref to it inside.
