"""Safetensors checkpoints, in and out. What differs between their dialects is converted here, at the file's edge."""
