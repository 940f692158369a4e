# True means `attend` in Flax, Keras and ONNX, but `blocked` in PyTorch's nn.MultiheadAttention.
reference: jax
inputs:
  x: {shape: [2, 6, 16]}
  mask: {shape: [2, 6], lengths: [5, 3]}
model:
  - attention: {heads: 2, input: [x, mask], name: attend}
literal:
  torch: {attend: {}}
expect: {diverges: attend, cause: attention-mask}
