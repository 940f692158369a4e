# A padding mask that is true at real tokens, given to each framework in its own sense.
reference: jax
inputs:
  x: {shape: [2, 6, 16]}
  mask: {shape: [2, 6], lengths: [5, 3]}
model:
  - attention: {heads: 2, input: [x, mask], name: attend}
