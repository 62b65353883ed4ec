"""The error for a checkpoint that cannot be read as it is."""


class CheckpointError(ValueError):
    """Its message names the file and, where there is one, the tensor."""
