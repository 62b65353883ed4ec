"""Products with packed weights: one kernel, and a `Mainloop` for each way to multiply a stage."""
