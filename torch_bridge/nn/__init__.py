"""Layers, and the conversion of a module tree."""
