# JAX's `nearest` takes the nearest pixel centre, and PyTorch's rounds down. They agree only when enlarging by
# a whole number.
reference: torch
inputs:
  x: {shape: [2, 3, 8, 8]}
model:
  - resize: {size: 13, method: nearest, name: resize}
literal:
  jax: {resize: {}}
expect: {diverges: resize, cause: resize-convention}
