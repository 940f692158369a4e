# PyTorch's `nearest` rounds i * in / out down. The others can be made to pick the same pixels.
reference: torch
inputs:
  x: {shape: [2, 3, 8, 8]}
model:
  - resize: {size: 13, method: nearest, name: resize}
