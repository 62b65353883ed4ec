"""For kernels in Pallas Mosaic GPU, on Hopper."""
