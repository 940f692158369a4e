# The reference does not scale its scores, as in T5. PyTorch's stock layer always divides them by
# sqrt(features per head).
reference: jax
inputs:
  x: {shape: [2, 6, 16]}
model:
  - attention: {heads: 2, scale: 1, name: attend}
literal:
  torch: {attend: {}}
expect: {diverges: attend, cause: attention-scale}
