"""From settings to an experiment: loading the data, building the model, and validating the combination."""
