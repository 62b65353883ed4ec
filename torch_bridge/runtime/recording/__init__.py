"""Records what an XLA executable launches, once, to launch it again on torch's stream over torch's buffers."""
