# What is in this photo? ResNet-50, trained on ImageNet.
version: 1
inputs:
  photo: image
models:
  resnet: hf://timm/resnet50.a1_in1k
nodes:
  rgb:    {op: decode, in: photo, max_side: 2048}   # a phone's photo is reduced while it is decoded
  small:  {op: resize, short_side: 235, filter: bicubic}
  square: {op: center_crop, size: 224}
  pixels: {op: normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  logits: {op: infer, model: resnet}
  best:   {op: top_k, k: 5, softmax: true}          # the labels come with the model
outputs: [best]
