"""What the ops on text are made of."""
