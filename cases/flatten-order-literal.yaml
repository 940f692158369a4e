# Keras flattens an image as height, width, channels, so PyTorch's next kernel meets the values in another
# order.
reference: torch
inputs:
  x: {shape: [2, 3, 6, 6]}
model:
  - conv2d: {features: 4, kernel: 3}
  - flatten: {name: flat}
  - dense: {features: 5}
literal:
  tensorflow: {flat: {}}
expect: {diverges: flat, cause: tensor-layout}
