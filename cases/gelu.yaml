# JAX's GELU is the tanh approximation unless told otherwise; PyTorch's, Keras's and ONNX's are exact.
reference: torch
inputs:
  x: {shape: [8, 16]}
model:
  - dense: {features: 32, name: hidden}
  - gelu: {name: act}
  - dense: {features: 4, name: out}
literal:
  jax: {act: {}}
expect: {diverges: act, cause: gelu-approximation}
