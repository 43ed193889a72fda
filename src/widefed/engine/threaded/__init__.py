"""Each thread runs whole clients through a copy of the module."""
