# A line-by-line port from Keras to PyTorch: padding, epsilon and flatten order all differ.
reference: paper.py:build
port: first_try.py:build
inputs: paper.py:inputs
weights: copy
expect: {diverges: conv, cause: padding}
