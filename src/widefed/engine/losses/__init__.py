"""What a loss means by its targets: which labels count, and which outputs predict them."""
