"""Formats as data, and the arithmetic that every back end shares."""
