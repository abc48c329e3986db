"""One file per built-in op: `center_crop` is the class `CenterCrop` in center_crop.py."""
