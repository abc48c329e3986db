"""onnxruntime on a GPU or another device."""
