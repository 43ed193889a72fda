"""The mathematics of a round, on tensors. Nothing here reads files or prints."""
