# Find faces with YuNet, and cut each out upright at 112x112, as face recognisers take them.
# The model is onnx/yunet_n_dynamic.onnx, from https://github.com/ShiqiYu/libfacedetection.train (Apache-2.0).
#   python samples/faces/faces.py yunet_n_dynamic.onnx photo.jpg crops
version: 1
inputs:
  photo: image
models:
  yunet: {}
nodes:
  rgb:    {op: decode, in: photo, max_side: 2048}
  small:  {op: resize, max_side: 640}
  padded: {op: pad, multiple: 32}
  pixels: {op: normalize, scale: 1, channels: bgr}
  cells:  {op: infer, model: yunet}
  found:  {op: detections, format: yunet, min_score: 0.6, iou: 0.3, max: 50}
  faces:
    for_each: found
    nodes:
      crop: {op: align, in: {image: rgb, landmarks: item}, size: 112}
    outputs: {box: item.box, score: item.score, landmarks: item.landmarks, crop: crop}
outputs: [faces]
