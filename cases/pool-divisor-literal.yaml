# ONNX's average pool leaves the padding out of its divisor and PyTorch's counts it, so the borders differ.
reference: torch
inputs:
  x: {shape: [2, 3, 8, 8]}
model:
  - avg_pool2d: {kernel: 3, stride: 1, padding: 1, name: pool}
literal:
  onnx: {pool: {}}
expect: {diverges: pool, cause: pool-divisor}
