# TensorFlow's SAME puts the odd element of padding at the end. Padded that way, every framework agrees.
reference: tensorflow
inputs:
  x: {shape: [2, 8, 8, 3]}
model:
  - conv2d: {features: 4, kernel: 3, stride: 2, padding: same, name: conv}
  - relu
