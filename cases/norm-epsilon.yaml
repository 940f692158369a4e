# Batch norm and layer norm with PyTorch's epsilon of 1e-5, stated in every framework.
reference: torch
inputs:
  x: {shape: [8, 16]}
model:
  - batch_norm: {name: bn}
  - dense: {features: 16}
  - layer_norm: {name: ln}
