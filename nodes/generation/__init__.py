"""What `generate` is made of: the rules of a model's config, sampling, the cache, and the ops of one turn."""
