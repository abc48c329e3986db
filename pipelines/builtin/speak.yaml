# Read text aloud with a Piper voice. It needs the program espeak-ng.
version: 1
inputs:
  text: text
models:
  voice: hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
nodes:
  parts: {op: sentences, max_length: 120}   # the voice's memory grows with the length of a part
  spoken:
    for_each: parts
    nodes:
      phonemes: {op: phonemize, model: voice}
      samples:  {op: infer, model: voice}
      part:     {op: to_audio, in: {samples: samples, rate: phonemes.rate}, pause: 0.1}
  sound: {op: join}
outputs: [sound]
partial: [sound]
