# A photo library: tags, text, faces and a vector for each photo. Run the same command whenever photos come or go.
# `faces` takes YuNet, as in ../faces/faces.yaml, and `text` takes PP-OCR's three files, as the built-in `ocr` does.
#   tightrope run samples/library/library.yaml ~/Pictures --output library.jsonl --update \
#     --set models.yunet=yunet_n_dynamic.onnx --set nodes.text.set.models.det=det.onnx \
#     --set nodes.text.set.models.cls=cls.onnx --set nodes.text.set.models.rec=rec.onnx
#   python samples/library/search.py library.jsonl espresso
version: 1
memory: 320MiB
inputs:
  photo: image
models:
  yunet: {}
nodes:
  rgb:    {op: decode, in: photo, max_side: 2000}
  tags:   {op: pipeline, file: classify, in: rgb}
  text:   {op: pipeline, file: ocr, in: rgb}
  looks:  {op: pipeline, file: embed, in: rgb}
  small:  {op: resize, in: rgb, max_side: 640}
  padded: {op: pad, multiple: 32}
  pixels: {op: normalize, scale: 1, channels: bgr}
  cells:  {op: infer, model: yunet}
  faces:  {op: detections, format: yunet, min_score: 0.6, iou: 0.3, max: 50}
outputs: {tags: tags.best, lines: text.lines, faces: faces, vector: looks.vector.0}
