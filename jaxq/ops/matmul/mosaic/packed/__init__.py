"""Products with packed weights: one pipeline, in `matmul`, and a `Share` for each way to multiply a stage."""
