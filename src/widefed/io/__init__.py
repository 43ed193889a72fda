"""The run folder: its files, checkpoints, results, and prediction from a saved model."""
