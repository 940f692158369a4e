reference: {model: model.py:build, step: model.py:make_step}
inputs: model.py:inputs
steps: 2
