"""Files of arrays and images."""
