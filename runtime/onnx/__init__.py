"""Reading and cutting ONNX files without loading their weights. Only child processes import this package."""
