# A dropout that keeps 0.8 of its input, as TensorFlow 1 would state it, has a rate of 0.2 in every framework.
reference: tensorflow
inputs:
  x: {shape: [8, 32]}
model:
  - dense: {features: 32}
  - dropout: {keep_prob: 0.8, active: true, name: drop}
