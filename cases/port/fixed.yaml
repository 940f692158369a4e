# The same port with its three fixes.
reference: paper.py:build
port: fixed.py:build
inputs: paper.py:inputs
weights: copy
