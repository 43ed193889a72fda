"""What the stacked path does differently on the CPU: its own kernels, and a tape of calls."""
