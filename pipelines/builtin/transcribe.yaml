# Write down what is said in a recording of any length, with Whisper.
version: 1
inputs:
  audio: audio
models:
  whisper: hf://openai/whisper-base   # or whisper-tiny, or whisper-small
nodes:
  stretches: {op: split_audio, max_seconds: 30}   # cuts at pauses, and leaves out silence
  segments:
    for_each: stretches
    nodes:
      samples: {op: decode_audio, in: item.audio, rate: 16000}
      mel:     {op: log_mel, model: whisper}
      tokens:  {op: transcribe, model: whisper, max_tokens: 380}   # add `language: de` to skip detecting it
      words:   {op: detokenize}
    keep: "words != ''"
    outputs: {start: item.start, end: item.end, text: words}
  text: {op: join, field: text}
outputs: [text, segments]
partial: [text]
