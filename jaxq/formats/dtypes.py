"""The scalar types, by their short names."""

import ml_dtypes
import numpy as np

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2 = np.dtype(ml_dtypes.float8_e5m2)
E2M3 = np.dtype(ml_dtypes.float6_e2m3fn)
E3M2 = np.dtype(ml_dtypes.float6_e3m2fn)
E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)
INT4 = np.dtype(ml_dtypes.int4)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
BF16 = np.dtype(ml_dtypes.bfloat16)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
WIDE_DTYPES = (F32, F16, BF16)
FP8_DTYPES = (E4M3, E5M2)


def largest(dtype: np.dtype) -> float:
    """The largest finite value of a floating-point type."""
    return float(ml_dtypes.finfo(dtype).max)
