type: blended
datasets: [{type: file, path: megatron}, {type: file, path: fast-llm}]
weights: [0.7, 0.3]
stages: [{from_tokens: 40, weights: [1, 2]}]
