"""From a model's name to prepared files in the cache."""
