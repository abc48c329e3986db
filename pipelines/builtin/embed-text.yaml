# A text as a vector of length 1, from MiniLM. The closer two meanings, the nearer their dot product is to 1.
version: 1
inputs:
  text: text
models:
  minilm:
    path: hf://sentence-transformers/all-MiniLM-L6-v2/model.safetensors
    shapes: {input_ids: [1, 1..256], attention_mask: [1, 1..256], token_type_ids: [1, 1..256]}
nodes:
  tokens: {op: tokenize, file: hf://sentence-transformers/all-MiniLM-L6-v2/tokenizer.json, max_length: 256}
  hidden: {op: infer, model: minilm}
  pooled: {op: mean_pool, in: {hidden: hidden, mask: tokens}}
  vector: {op: l2_normalize}   # [1, 384], from the first 256 tokens
outputs: [vector]
