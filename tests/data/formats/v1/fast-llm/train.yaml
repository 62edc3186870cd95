config:
  type: blended
  datasets:
  - {type: memmap, path: train-000000-00000.fast_llm_dataset}
  - {type: memmap, path: train-000001-00000.fast_llm_dataset}
  weights: [72, 59]
metadata:
  tokenloom_version: 1
  num_documents: 12
  num_tokens: 131
