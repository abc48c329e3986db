"""Pure passes from a checked graph to a verified plan."""
