# Plain functions: the port scales pixels to [-1, 1] where the reference uses ImageNet's constants.
reference: pixels.py:imagenet
port: pixels.py:symmetric
inputs: pixels.py:inputs
expect: {cause: input-scaling}
