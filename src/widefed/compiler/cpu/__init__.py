"""The CPU back end: kernels generated with LLVM, and steps replayed as lists of calls."""
