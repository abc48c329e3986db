# Listen to a recording and answer it aloud: `transcribe`, `chat` and `speak` in one. It needs the program espeak-ng.
version: 1
inputs:
  audio: audio
models:
  whisper: hf://openai/whisper-base
  chat: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  voice: hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
nodes:
  stretches: {op: split_audio, max_seconds: 30}
  said:
    for_each: stretches
    nodes:
      samples: {op: decode_audio, in: item.audio, rate: 16000}
      mel:     {op: log_mel, model: whisper}
      found:   {op: transcribe, model: whisper, max_tokens: 380}
      words:   {op: detokenize}
  heard: {op: join}

  prompt: {op: tokenize, model: chat, chat: true, when: "heard != ''"}   # silence gets no answer
  tokens: {op: generate, model: chat, max_tokens: 96}
  reply:  {op: detokenize}

  parts: {op: sentences, max_length: 100}
  spoken:
    for_each: parts
    nodes:
      phonemes: {op: phonemize, model: voice}
      waveform: {op: infer, model: voice}
      part:     {op: to_audio, in: {samples: waveform, rate: phonemes.rate}, pause: 0.1}
  sound: {op: join}
outputs: [heard, reply, sound]
partial: [heard, reply, sound]
