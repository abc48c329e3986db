"""Reading and cutting ONNX files without loading their weights. Imported only in the prepare child."""
