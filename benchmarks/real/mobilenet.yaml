reference: applications.py:mobilenet
port: mobilenet.py:build
inputs: applications.py:inputs
weights: copy
