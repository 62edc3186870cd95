config:
  type: blended
  name: v1
  datasets:
  - type: blended
    name: fast-llm
    datasets:
    - {type: memmap, path: fast-llm/train-000000-00000.fast_llm_dataset}
    - {type: memmap, path: fast-llm/train-000001-00000.fast_llm_dataset}
    weights: [72, 59]
  - type: blended
    name: megatron
    datasets:
    - {type: memmap, path: megatron/train-000000-00000}
    - {type: memmap, path: megatron/train-000001-00000}
    weights: [52, 48]
  weights: [0.533702212174, 0.466297787826]
metadata:
  tokenloom_version: 1
  num_documents: 21
  num_tokens: 231
