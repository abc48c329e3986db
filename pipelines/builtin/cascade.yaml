# ResNet-18 answers if it is sure. ViT-B/16, seven times its size, is loaded only for the other photos.
version: 1
inputs:
  photo: image
models:
  resnet: hf://timm/resnet18.a1_in1k
  vit: hf://google/vit-base-patch16-224
nodes:
  rgb:    {op: decode, in: photo, max_side: 2048}
  small:  {op: resize, short_side: 235, filter: bicubic}
  square: {op: center_crop, size: 224}
  pixels: {op: normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  logits: {op: infer, model: resnet}
  quick:  {op: top_k, k: 5, softmax: true}

  stretched:  {op: resize, in: rgb, size: {like: vit}}
  vit_pixels: {op: normalize, mean: 0.5, std: 0.5}
  vit_logits: {op: infer, model: vit, when: "quick.0.score < 0.8"}
  best:       {op: top_k, k: 5, softmax: true, when: "vit_logits != null", else: quick}
outputs: [best]
