# Keras's `same` gives the shape of PyTorch's `padding=1, output_padding=1`, but crops the other end.
reference: torch
inputs:
  x: {shape: [2, 4, 5, 5]}
model:
  - conv_transpose2d: {features: 3, kernel: 3, stride: 2, padding: 1, output_padding: 1, name: up}
literal:
  tensorflow: {up: {padding: same, output_padding: null}}
expect: {diverges: up, cause: padding}
