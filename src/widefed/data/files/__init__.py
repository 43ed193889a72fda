"""Files of arrays and images, and telling the formats apart."""
