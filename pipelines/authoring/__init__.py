"""Help with writing pipelines: a first file for a model, the ops on offer, and a schema for editors."""
