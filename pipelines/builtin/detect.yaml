# What is where in this photo? DETR, trained on COCO's 80 kinds of object.
version: 1
inputs:
  photo: image
models:
  detr: hf://facebook/detr-resnet-50
nodes:
  rgb:     {op: decode, in: photo, max_side: 2048}
  small:   {op: resize, short_side: 480, max_side: 640}   # 800 and 1333 find smaller things, at 3 times the cost
  pixels:  {op: normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  guesses: {op: infer, model: detr}
  objects: {op: detections, format: detr, min_score: 0.7}  # boxes are in the photo's own pixels
outputs: [objects]
