"""Published experiments, run from ordinary settings files and set beside their sources."""
