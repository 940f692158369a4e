# A GRU's gates are r, z, n in PyTorch and Flax, and z, r, n in Keras and ONNX. With the weights reordered,
# and the reset gate applied after the recurrent product, all agree.
reference: torch
inputs:
  x: {shape: [2, 6, 4]}
model:
  - gru: {features: 5, name: gru}
