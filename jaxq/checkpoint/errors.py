"""The error for a checkpoint that cannot be read as it is."""


class CheckpointError(ValueError):
    """Says that a checkpoint cannot be read as it is. The message names the file and, if there is one, the tensor."""
