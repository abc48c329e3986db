"""From a model's name in a pipeline to files that will not change, and its signature."""
