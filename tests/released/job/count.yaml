inputs: {photo: image}
state:
  seen: {shape: [1], dtype: float32, next: out}
nodes:
  rgb: {op: decode, in: photo}
  out: {op: python, call: "steps.py:count", in: seen}
