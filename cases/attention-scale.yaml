# Attention without the division by sqrt(features per head), as in T5. Stock layers cannot do that, so it is
# written out.
reference: jax
inputs:
  x: {shape: [2, 6, 16]}
model:
  - attention: {heads: 2, scale: 1, name: attend}
