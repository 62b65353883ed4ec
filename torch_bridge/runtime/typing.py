"""The types that Python cannot spell."""

from collections.abc import Callable
from typing import Any, TypeAlias

PyTree: TypeAlias = Any  # Tensors, arrays or constants, in any containers that JAX knows.
TreeFunction: TypeAlias = Callable[..., PyTree]
AutogradContext: TypeAlias = Any  # torch's `ctx`, which takes any attribute.
CStruct: TypeAlias = Any  # Of ctypes or of CUDA's bindings, whose fields are made at run time.
