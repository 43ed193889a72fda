"""The settings of a run, and their TOML form. This package loads without PyTorch."""
