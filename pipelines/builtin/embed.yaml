# A photo as a vector of length 1, from DINOv2. The more alike two photos, the nearer their dot product is to 1.
version: 1
inputs:
  photo: image
models:
  dino: hf://facebook/dinov2-small
nodes:
  rgb:      {op: decode, in: photo, max_side: 2048}
  small:    {op: resize, short_side: 256, filter: bicubic}
  square:   {op: center_crop, size: 224}
  pixels:   {op: normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  features: {op: infer, model: dino}
  vector:   {op: l2_normalize, in: features.pooler_output}   # [1, 384]
outputs: [vector]
