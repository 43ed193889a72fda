"""The constants in the convergence theorems, for one experiment: measured, known, and put into the bounds."""
