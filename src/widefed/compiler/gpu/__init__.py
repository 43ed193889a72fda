"""What the stacked path does differently on a CUDA GPU: its own kernels, and captured graphs."""
