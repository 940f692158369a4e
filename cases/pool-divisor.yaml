# PyTorch's average pool counts the padding in its divisor. Keras and ONNX can be made to do the same.
reference: torch
inputs:
  x: {shape: [2, 3, 8, 8]}
model:
  - avg_pool2d: {kernel: 3, stride: 1, padding: 1, name: pool}
