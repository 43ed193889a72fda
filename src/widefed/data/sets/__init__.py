"""The built-in data sets: where each is published, and how its files are read."""
