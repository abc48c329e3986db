# Take the noise out of a photo, a little in each turn, until it hardly changes. make.py writes the small model.
#   python samples/denoise/make.py
#   tightrope run samples/denoise/denoise.yaml samples/coffee.jpg --save clean
version: 1
inputs:
  photo: image
models:
  smoother: smoother.onnx
nodes:
  rgb:   {op: decode, in: photo, max_side: 640}
  noisy: {op: normalize}
  clean:
    repeat: 30
    carry: {latest: {initial: noisy, next: step.smoother}}
    until: "step.change.0 < 0.002"
    nodes:
      step: {op: infer, model: smoother, in: latest}
    outputs: {pixels: step.smoother, last_turn: turn}
  picture: {op: to_image, in: clean.pixels}
outputs: {picture: picture, last_turn: clean.last_turn}
