"""Rendering the IR as LLVM kernels, and running them with a client on each of the processor's cores."""
