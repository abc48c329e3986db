# Read the text in a picture with PP-OCR. Give its three ONNX files:
#   --set models.det=FILE --set models.cls=FILE --set models.rec=FILE
version: 1
inputs:
  photo: image
models:
  det: {}   # finds the lines
  cls: {}   # tells which are upside down
  rec: {}   # reads them
nodes:
  rgb:    {op: decode, in: photo, max_side: 2000, background: contrast}
  small:  {op: resize, short_side: 736, max_pixels: 330000, max_scale: 2, multiple: 32}   # raise for small print
  pixels: {op: normalize, mean: 0.5, std: 0.5, channels: bgr}
  map:    {op: infer, model: det}
  found:  {op: text_boxes}
  lines:
    for_each: found
    nodes:
      cut:    {op: crop, in: {image: rgb, box: item}, turn_tall: true}
      scaled: {op: resize, height: 48, max_width: 3200, antialias: false}
      line:   {op: pad, width: 192, fill: 128}

      middle: {op: center_crop, size: [48, 192]}   # squeezing a whole line to this size misleads cls
      sample: {op: normalize, mean: 0.5, std: 0.5, channels: bgr}
      sides:  {op: infer, model: cls}
      side:   {op: top_k, k: 1}

      upright: {op: rotate, in: line, degrees: 180, when: "side.0.index == 1 and side.0.score > 0.9", else: line}
      tensor:  {op: normalize, mean: 0.5, std: 0.5, channels: bgr}
      scores:  {op: infer, model: rec}
      first:   {op: ctc_decode}

      # A line that was turned and then read badly is read again as it lay.
      again:    {op: normalize, in: line, mean: 0.5, std: 0.5, channels: bgr,
                 when: "side.0.index == 1 and side.0.score > 0.9 and first.score < 0.8"}
      rescores: {op: infer, model: rec}
      read:     {op: ctc_decode, when: "rescores != null", else: first}
    keep: "read.score >= 0.5"
    outputs: {text: read.text, score: read.score, quad: item.quad}
outputs: [lines]
