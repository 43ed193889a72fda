"""Advice on settings: the theory sets the ranges, and a short pilot on validation rows decides."""
