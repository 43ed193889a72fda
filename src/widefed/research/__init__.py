"""Experiments on wide networks, and reproductions of published results."""
