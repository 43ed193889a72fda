"""Executors: they train a cohort of clients from given weights, and know no algorithm by name."""
