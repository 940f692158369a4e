# A pool's stride defaults to its window in PyTorch and to 1 in Flax, so the result has another shape.
reference: torch
inputs:
  x: {shape: [2, 3, 8, 8]}
model:
  - max_pool2d: {kernel: 2, name: pool}
  - flatten
  - dense: {features: 5}
literal:
  jax: {pool: {}}
expect: {diverges: pool, cause: stride}
