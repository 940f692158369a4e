# A pool's stride defaults to its window in PyTorch. Stated, it is the same in every framework.
reference: torch
inputs:
  x: {shape: [2, 3, 8, 8]}
model:
  - max_pool2d: {kernel: 2, name: pool}
  - flatten
  - dense: {features: 5}
