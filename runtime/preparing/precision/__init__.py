"""Models in fewer bits: making them, comparing them with the original, and choosing."""
