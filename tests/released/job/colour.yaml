memory: 1GiB
inputs: {photo: image}
models: {mean: mean.onnx}
nodes:
  rgb: {op: decode}
  small: {op: resize, size: [4, 4]}
  pixels: {op: normalize}
  scores: {op: infer, model: mean}
  best: {op: top_k, k: 1, labels: labels.txt}
