"""What kernels share. It knows no op, and its two halves are imported only when a kernel needs them."""
