# Two models in a row: `head` reads the tensor that `trunk` gives.
# They are the two halves of hf://timm/resnet50.a1_in1k (Apache-2.0), which split.py writes beside this file.
#   python samples/chain/split.py
#   tightrope run samples/chain/chain.yaml samples/coffee.jpg --memory 192MiB
version: 1
inputs:
  photo: image
models:
  trunk: trunk.onnx
  head: head.onnx
nodes:
  rgb:      {op: decode, in: photo, max_side: 2048}
  small:    {op: resize, short_side: 235, filter: bicubic}
  square:   {op: center_crop, size: 224}
  pixels:   {op: normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  features: {op: infer, model: trunk}
  logits:   {op: infer, model: head}
  best:     {op: top_k, k: 5, softmax: true, labels: labels.txt}
outputs: [best]
