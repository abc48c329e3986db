"""Edits that make the graphs which onnxruntime has optimised faster still."""
