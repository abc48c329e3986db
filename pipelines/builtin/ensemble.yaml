# ResNet-50 and ViT-B/16 vote: 428 MiB of weights, whatever the budget.
version: 1
inputs:
  photo: image
models:
  resnet: hf://timm/resnet50.a1_in1k
  vit: hf://google/vit-base-patch16-224
nodes:
  rgb: {op: decode, in: photo, max_side: 2048}

  # Each model gets the picture the way it was trained on.
  small:         {op: resize, in: rgb, short_side: 235, filter: bicubic}
  square:        {op: center_crop, size: 224}
  resnet_pixels: {op: normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  resnet_logits: {op: infer, model: resnet}
  resnet_votes:  {op: softmax}

  stretched:  {op: resize, in: rgb, size: {like: vit}}
  vit_pixels: {op: normalize, mean: 0.5, std: 0.5}
  vit_logits: {op: infer, model: vit}
  vit_votes:  {op: softmax}

  votes: {op: mean, in: [resnet_votes, vit_votes]}
  best:  {op: top_k, k: 5}
outputs: [best]
