"""Training a cohort of clients from given weights, and evaluating a model. No algorithm is known here."""
