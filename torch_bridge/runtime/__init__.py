"""Runs JAX functions on torch's tensors."""
