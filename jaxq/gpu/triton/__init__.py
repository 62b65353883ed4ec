"""For kernels in Pallas Triton."""
