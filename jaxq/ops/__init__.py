"""The public ops. Each checks its arguments, chooses a back end and calls it."""
