"""A translation model around torch.nn.Transformer."""

import math

import torch
from torch import nn

WIDTH = 24


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.src_embed = nn.Embedding(37, WIDTH)
        self.tgt_embed = nn.Embedding(31, WIDTH)
        self.transformer = nn.Transformer(WIDTH, 4, 2, 2, dim_feedforward=40, batch_first=True)
        self.generator = nn.Linear(WIDTH, 31)
        angles = torch.outer(torch.arange(16.0), 10000 ** (-torch.arange(0, WIDTH, 2) / WIDTH))
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, src, tgt):
        length = tgt.size(1)
        hidden = self.transformer(
            self.src_embed(src) * math.sqrt(WIDTH) + self.pe[: src.size(1)],
            self.tgt_embed(tgt) * math.sqrt(WIDTH) + self.pe[:length],
            tgt_mask=torch.ones(length, length, dtype=torch.bool).triu(1),
            src_key_padding_mask=src == 0,
            tgt_key_padding_mask=tgt == 0,
            memory_key_padding_mask=src == 0,
        )
        return self.generator(hidden)


def build():
    torch.manual_seed(0)
    model = Translator()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
        else:
            nn.init.normal_(parameter, mean=float(name.endswith("weight")), std=0.15)
    return model.eval()
