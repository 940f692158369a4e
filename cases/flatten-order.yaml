# PyTorch flattens an image as channels, height, width. Keras and Flax agree if they transpose it back first.
reference: torch
inputs:
  x: {shape: [2, 3, 6, 6]}
model:
  - conv2d: {features: 4, kernel: 3}
  - flatten: {name: flat}
  - dense: {features: 5}
