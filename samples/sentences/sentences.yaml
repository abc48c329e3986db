# A sentence as a vector of length 1. The closer two meanings, the nearer their dot product is to 1.
# The model is fetched from https://huggingface.co/Xenova/all-MiniLM-L6-v2 (Apache-2.0). Needs tightrope[text].
#   python samples/sentences/search.py "Where can I get a hot drink?" "The cafe opens at eight." "It may rain."
version: 1
inputs:
  sentence: text
models:
  minilm:
    path: hf://Xenova/all-MiniLM-L6-v2
    shapes: {input_ids: [1, 1..256], attention_mask: [1, 1..256], token_type_ids: [1, 1..256]}
nodes:
  tokens: {op: tokenize, in: sentence, file: hf://Xenova/all-MiniLM-L6-v2/tokenizer.json, max_length: 256}
  hidden: {op: infer, model: minilm}
  pooled: {op: mean_pool, in: {hidden: hidden, mask: tokens}}
  vector: {op: l2_normalize}   # [1, 384]
outputs: [vector]
