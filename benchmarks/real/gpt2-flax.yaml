reference: gpt2.py:in_torch
port: gpt2.py:in_flax
inputs: gpt2.py:inputs
