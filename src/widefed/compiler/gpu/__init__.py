"""The CUDA back end: Triton kernels, and steps replayed as CUDA graphs. It has never been run on a GPU."""
