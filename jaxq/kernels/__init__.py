"""Pallas kernels. A back end's package lists its kernels in `KERNELS`, by the name of the reference function."""
