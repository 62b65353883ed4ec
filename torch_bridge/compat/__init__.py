"""Other projects' signatures, as thin adapters. Each keeps its original's refusals, and also runs on a CPU."""

from torch_bridge.compat import dspark, fp8_mm, nvfp4, wo_a_w8

__all__ = ["dspark", "fp8_mm", "nvfp4", "wo_a_w8"]
