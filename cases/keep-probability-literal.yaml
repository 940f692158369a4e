# A keep probability of 0.8 is copied as the rate. The sides share one mask here, so it shows in the scale.
reference: tensorflow
inputs:
  x: {shape: [8, 32]}
model:
  - dense: {features: 32}
  - dropout: {keep_prob: 0.8, active: true, name: drop}
literal:
  torch: {drop: {}}
expect: {diverges: drop, cause: dropout-rate}
