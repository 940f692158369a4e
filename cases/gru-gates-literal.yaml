# ONNX's GRU applies the reset gate before the recurrent product by default; PyTorch's applies it after.
reference: torch
inputs:
  x: {shape: [2, 6, 4]}
model:
  - gru: {features: 5, name: gru}
literal:
  onnx: {gru: {}}
expect: {diverges: gru, cause: rnn-convention}
