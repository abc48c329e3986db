"""Pure passes that turn a spec into a graph, or into every problem in it."""
