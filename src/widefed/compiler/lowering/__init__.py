"""Expressing one client's graph of operations in the IR. PyTorch runs any operation without a rule."""
