inputs: {x: {type: tensor, dtype: float32, shape: [1, 3]}}
nodes:
  scaled: {op: "steps.py:Scale", by: 2}
  shares: {op: softmax, when: "true", else: scaled}
