# Watch cameras: find objects, follow them, and name each more exactly once, when it first appears.
# The model is yolox_nano.onnx, from the releases of https://github.com/Megvii-BaseDetection/YOLOX (Apache-2.0).
#   tightrope run samples/camera/camera.yaml rtsp://door/stream /dev/video0 --set models.yolox=yolox_nano.onnx --json \
#     | python samples/camera/events.py >> events.csv
version: 1
memory: 320MiB   # for one camera of 1280x720; a refusal names the budget for yours
inputs:
  frame: image
models:
  yolox: {}
nodes:
  rgb:      {op: decode, in: frame}
  boxed:    {op: letterbox, size: {like: yolox}, anchor: top_left, antialias: false}
  pixels:   {op: normalize, scale: 1, channels: bgr}
  cells:    {op: infer, model: yolox}
  # Add `classes: [person, car]` to watch for only those.
  found:    {op: detections, format: yolox, min_score: 0.1, max: 50, labels: ../video/coco.txt}
  followed: {op: track, new_score: 0.4}   # a weak detection can continue a track, but not start one
  objects:
    for_each: followed
    nodes:
      cut:  {op: crop, in: {image: rgb, box: item}, when: item.new}
      kind: {op: pipeline, file: classify, set: {models.resnet: "hf://timm/resnet18.a1_in1k"}}
    outputs: {id: item.id, box: item.box, score: item.score, label: item.label, name: kind.best.0.label}
outputs: [objects]
