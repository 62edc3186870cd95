config:
  type: memmap
  path: train-000000-00000
metadata:
  tokenloom_version: 1
  num_documents: 2
  num_tokens: 8
