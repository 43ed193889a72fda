"""Advice on settings: the theory brackets them, and a short pilot on validation rows decides."""
