"""The kinds of input that a pipeline can take."""
