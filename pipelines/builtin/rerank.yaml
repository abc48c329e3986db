# How well does this passage answer this query? A higher score is better. MiniLM, trained on MS MARCO.
version: 1
inputs:
  query: text
  passage: text
models:
  minilm:
    path: hf://cross-encoder/ms-marco-MiniLM-L6-v2/model.safetensors
    shapes: {input_ids: [1, 1..512], attention_mask: [1, 1..512], token_type_ids: [1, 1..512]}
nodes:
  tokens: {op: tokenize, in: {text: query, pair: passage}, file: hf://cross-encoder/ms-marco-MiniLM-L6-v2/tokenizer.json}
  logits: {op: infer, model: minilm}
  best:   {op: top_k, k: 1}
outputs: {score: best.0.score}   # the raw logit, as a number
