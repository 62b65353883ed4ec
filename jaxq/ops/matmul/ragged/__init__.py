"""Experts' products and their gradients, on rows that are padded until each expert has whole blocks."""
