# Plain functions: the port averages recall over samples (micro), the reference over classes (macro).
reference: recall.py:macro
port: recall.py:micro
inputs: recall.py:inputs
expect: {diverges: divide}
