# Find the objects in a photo, then name each more exactly: `detect` knows "dog", and `classify` the breed.
version: 1
inputs:
  photo: image
nodes:
  rgb:   {op: decode, in: photo, max_side: 2048}
  found: {op: pipeline, file: detect.yaml}
  objects:
    for_each: found.objects
    nodes:
      cut:  {op: crop, in: {image: rgb, box: item}}
      kind: {op: pipeline, file: classify.yaml}
    outputs: {box: item.box, score: item.score, label: item.label, name: kind.best.0.label}
outputs: [objects]
