"""Figures and pages, made from what runs leave in their folders."""
