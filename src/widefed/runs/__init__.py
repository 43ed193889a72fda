"""One federated run: its settings, its rounds, its folder and its checkpoints."""
