# PyTorch's `padding=1` for TensorFlow's SAME: with stride 2 on an even size, the shape is right and the
# result is shifted.
reference: tensorflow
inputs:
  x: {shape: [2, 8, 8, 3]}
model:
  - conv2d: {features: 4, kernel: 3, stride: 2, padding: same, name: conv}
  - relu
literal:
  torch: {conv: {padding: 1}}
expect: {diverges: conv, cause: padding}
