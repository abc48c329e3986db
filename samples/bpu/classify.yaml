# ResNet-50 on a Horizon BPU. Put your compiled model beside this file, or add --set models.resnet=FILE.hbm
#   tightrope run samples/bpu/classify.yaml samples/coffee.jpg --set nodes.best.labels=labels.txt
version: 1
inputs:
  photo: image
models:
  resnet: resnet50.hbm      # NHWC int8 in, scores out, quantised or float
nodes:
  rgb:    {op: decode, in: photo, max_side: 2048}
  small:  {op: resize, size: {like: resnet}}
  pixels: {op: normalize, scale: 1, mean: 128, layout: nhwc, dtype: int8}   # the rest is compiled into the model
  raw:    {op: infer, model: resnet}
  scores: {op: dequantize}                                                  # by the model's own scales
  best:   {op: top_k, k: 5}
outputs: [best]
