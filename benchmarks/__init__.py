"""Times jaxq and its peers on an NVIDIA GPU. Run `python -m benchmarks`."""
