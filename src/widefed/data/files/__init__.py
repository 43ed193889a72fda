"""Readers for files of arrays and images."""
