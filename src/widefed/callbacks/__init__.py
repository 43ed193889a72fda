"""What happens around training: writing the run folder, reporting rounds, and the progress bar."""
