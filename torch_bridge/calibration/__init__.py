"""Runs a model on sample inputs: to fit its weights, and to measure what rounding each one costs."""
