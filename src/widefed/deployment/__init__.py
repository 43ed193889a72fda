"""Training on real sites. Only `flower.py` imports Flower; the other modules exchange `Message`s."""
