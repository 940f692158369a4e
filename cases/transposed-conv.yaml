# PyTorch's usual upsampling by 2. Flax needs the kernel flipped and other numbers as padding; Keras crops
# afterwards.
reference: torch
inputs:
  x: {shape: [2, 4, 5, 5]}
model:
  - conv_transpose2d: {features: 3, kernel: 3, stride: 2, padding: 1, output_padding: 1, name: up}
