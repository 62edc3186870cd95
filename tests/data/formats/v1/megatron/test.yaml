config:
  type: blended
  datasets:
  - {type: memmap, path: test-000000-00000}
  - {type: memmap, path: test-000001-00000}
  weights: [20, 11]
metadata:
  tokenloom_version: 1
  num_documents: 3
  num_tokens: 31
