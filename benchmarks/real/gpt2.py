"""distilgpt2 from the Hugging Face hub, in PyTorch and in Flax. Needs transformers 4.57."""

import numpy as np
import transformers

NAME = "distilbert/distilgpt2"


def in_torch():
    return transformers.GPT2LMHeadModel.from_pretrained(NAME, use_cache=False).eval()


def in_flax():
    return transformers.FlaxGPT2LMHeadModel.from_pretrained(NAME)


def inputs():
    texts = ["A port is right when every tensor agrees with the reference.", "Rounding is no fault."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    return {name: np.asarray(value) for name, value in tokenizer(texts, padding=True).items()}


def in_onnx():
    import torch

    given = {name: torch.tensor(value) for name, value in inputs().items()}
    return torch.onnx.export(in_torch(), (), kwargs=given, output_names=["logits"]).model_proto
