"""Training on real sites. Only `flower.py` knows Flower; the rest exchanges `Message`s."""
