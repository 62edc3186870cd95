config:
  type: memmap
  path: train-000000-00000
metadata:
  tokenloom_version: 1
  num_documents: 40
  num_tokens: 1594
