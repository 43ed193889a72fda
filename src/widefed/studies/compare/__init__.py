"""Is federating worth it? The same model trained federated, pooled, and by each client alone."""
