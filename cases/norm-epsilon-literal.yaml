# The default epsilons differ: 1e-5 in PyTorch, 1e-3 in Keras, and 1e-6 in Flax's layer norm.
reference: torch
inputs:
  x: {shape: [8, 16]}
model:
  - batch_norm: {name: bn}
  - dense: {features: 16}
  - layer_norm: {name: ln}
literal:
  tensorflow: {bn: {}, ln: {}}
  jax: {ln: {}}
expect: {diverges: bn, cause: norm-epsilon}
