"""Run a graph of models inside a memory budget."""
