"""Turns one client's traced training step into kernels that run it for many clients at once.

A step is recorded (`graphs`), simplified (`rewrites`, `fusions`), run on a stack of clients (`batching`,
`rules`, `cpu`, `gpu`) and replayed (`replay`). A stack is a tensor whose first axis is the clients'.
"""
