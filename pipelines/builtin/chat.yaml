# Answer a message with a small language model.
version: 1
inputs:
  text: text
models:
  chat: hf://HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  prompt: {op: tokenize, model: chat, chat: true}        # add `system: ...` to instruct it
  tokens: {op: generate, model: chat, max_tokens: 256}   # add `temperature: 0.7` for varied answers
  reply:  {op: detokenize}
outputs: {text: reply}
partial: [text]
