"""The kinds of input, one a file. `type: image` in a pipeline is the class `ImageInput` in image.py, and so on."""
