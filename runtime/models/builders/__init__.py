"""ONNX graphs from config.json and safetensors, without PyTorch: one module for each family of models."""
