inputs: {a: text, b: text}
nodes:
  out: {op: python, call: "steps.py:join", in: {a: a, b: b}}
