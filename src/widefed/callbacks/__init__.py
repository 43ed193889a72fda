"""What happens around training: writing the run folder, logging rounds, and the progress bar."""
