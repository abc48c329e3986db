# Is somebody speaking? Silero VAD hears 32 ms at a time, and remembers what came before.
# The model is src/silero_vad/data/silero_vad.onnx, from https://github.com/snakers4/silero-vad (MIT).
#   python samples/voice/voice.py silero_vad.onnx speech.wav
version: 1
inputs:
  chunk: {type: tensor, shape: [1, 576], dtype: float32}   # 64 old samples and 512 new ones, at 16 kHz
models:
  silero: {}
state:
  memory: {shape: [2, 1, 128], dtype: float32, initial: 0, next: vad.stateN}
nodes:
  vad: {op: infer, model: silero, in: {input: chunk, state: memory, sr: {value: 16000}}}
outputs: {speech: vad.output}
