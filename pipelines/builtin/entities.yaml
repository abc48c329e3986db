# The people, organisations and places in an English text, from BERT.
version: 1
inputs:
  text: text
models:
  bert:
    path: hf://dslim/bert-base-NER/model.safetensors
    shapes: {input_ids: [1, 1..512], attention_mask: [1, 1..512], token_type_ids: [1, 1..512]}
nodes:
  tokens:   {op: tokenize, file: hf://dslim/bert-base-NER/vocab.txt, truncate: false}   # 512 tokens at most
  logits:   {op: infer, model: bert}
  entities: {op: entities, in: {logits: logits, tokens: tokens, text: text}}   # PER, ORG, LOC or MISC
outputs: [entities]
