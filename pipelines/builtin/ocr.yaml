# Read the text in a picture with PP-OCR. Give its three ONNX files:
#   --set models.det=FILE --set models.cls=FILE --set models.rec=FILE
version: 1
inputs:
  photo: image
models:
  det: {}   # finds lines
  cls: {}   # tells which are upside down
  rec: {}   # reads them
nodes:
  rgb:    {op: decode, in: photo, max_side: 2000, background: contrast}
  small:  {op: resize, short_side: 736, max_pixels: 400000, max_scale: 2, multiple: 32, antialias: false}
  pixels: {op: normalize, mean: 0.5, std: 0.5, channels: bgr}
  map:    {op: infer, model: det}
  found:  {op: text_boxes}
  lines:
    for_each: found
    nodes:
      cut:     {op: crop, in: {image: rgb, box: item}, turn_tall: true}
      line:    {op: resize, height: 48, max_width: 3200, antialias: false}
      wide:    {op: pad, width: 192, fill: 128}
      middle:  {op: center_crop, size: [48, 192]}
      sample:  {op: normalize, mean: 0.5, std: 0.5, channels: bgr}
      sides:   {op: infer, model: cls}
      side:    {op: top_k, k: 1}
      upright: {op: rotate, in: line, degrees: 180, when: "side.0.index == 1 and side.0.score > 0.9", else: line}
      tensor:  {op: normalize, mean: 0.5, std: 0.5, channels: bgr}
      padded:  {op: pad, width: 320}
      scores:  {op: infer, model: rec}
      read:    {op: ctc_decode}
    keep: "read.score >= 0.5"
    outputs: {text: read.text, score: read.score, quad: item.quad}
outputs: [lines]
