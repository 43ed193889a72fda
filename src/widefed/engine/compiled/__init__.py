"""Training and evaluating on the CPU by compiled programs, with each core taking whole clients or batches."""
