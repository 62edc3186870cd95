config:
  type: blended
  datasets:
  - {type: memmap, path: train-000000-00000}
  - {type: memmap, path: train-000001-00000}
  weights: [237, 234]
metadata:
  tokenloom_version: 1
  num_documents: 20
  num_tokens: 471
