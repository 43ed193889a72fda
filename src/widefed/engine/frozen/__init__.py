"""Computing the features of a model's frozen part once for each row, and training the remainder on them."""
