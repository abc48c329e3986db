"""Finds the stretches of a graph that can run a strip at a time, so that their large tensors never exist whole."""
