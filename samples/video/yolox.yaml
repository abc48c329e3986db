# Objects in each frame of a video, with YOLOX-nano.
# The model is yolox_nano.onnx, from the releases of https://github.com/Megvii-BaseDetection/YOLOX (Apache-2.0).
#   tightrope run samples/video/yolox.yaml clip.mp4 --every 10 --set models.yolox=yolox_nano.onnx
version: 1
inputs:
  frame: image
models:
  yolox: {}
nodes:
  rgb:     {op: decode, in: frame}
  boxed:   {op: letterbox, size: {like: yolox}, anchor: top_left, antialias: false}
  pixels:  {op: normalize, scale: 1, channels: bgr}
  cells:   {op: infer, model: yolox}
  objects: {op: detections, format: yolox, min_score: 0.3, max: 20, labels: coco.txt}
outputs: [objects]
