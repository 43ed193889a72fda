"""Federated training. Start with `loop.py`, which is the whole training loop."""
