frameworks: [torch, onnx]
inputs: {x: {shape: [2, 2, 3]}}
model: [{dense: {features: 4}}, gelu, flatten]
