"""Turns one client's traced training step into kernels that run it for many clients at once."""
