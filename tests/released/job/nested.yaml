inputs: {photo: image}
nodes:
  colour: {op: pipeline, file: colour.yaml, in: photo, set: {nodes.best.k: 2}}
  names:
    for_each: colour.best
    keep: "item.score > 0.5"
    nodes:
      twice: {op: python, call: "steps.py:join", in: {a: item.label, b: item.label}}
outputs: {names: names, first: colour.best.0.label}
