"""The constants in FedAvg's convergence theorems, measured on one experiment."""
