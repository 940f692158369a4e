"""One attention layer in PyTorch, with a switch for each way of writing it and of getting it wrong."""

import math
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import xcheck

BATCH, TIME, WIDTH, HEADS = 3, 7, 32, 4
X = np.random.default_rng(0).standard_normal((BATCH, TIME, WIDTH), np.float32)
REAL = np.arange(TIME) < np.array([[7], [5], [3]])
AHEAD = torch.arange(TIME) - torch.arange(TIME)[:, None]


def causal(real):
    return AHEAD <= 0


def padding(real):
    return real[:, None, None, :]


def split(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def rotary(base=10000.0, interleaved=False, offset=0, share=1.0):
    def turn(x):
        width = int(x.shape[-1] * share)
        x, rest = (x, None) if share == 1 else (x[..., :width], x[..., width:])
        angles = torch.outer(torch.arange(x.shape[-2]) + offset, base ** -(torch.arange(0, width, 2) / width))
        cos, sin = angles.cos(), angles.sin()
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        pair = [a * cos - b * sin, b * cos + a * sin]
        turned = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
        return turned if rest is None else torch.cat([turned, rest], -1)

    return turn


def same(x):
    return x


class Attention(nn.Module):
    def __init__(self, **changes):
        super().__init__()
        torch.manual_seed(0)
        defaults = {
            "fused": False, "packed": False, "heads": HEADS, "shared": 1, "scale": (WIDTH // HEADS) ** -0.5,
            "keep": None, "bias": None, "after": None, "times": None, "axis": -1, "split": split,
            "turn": same, "turn_values": same, "tiled": False, "pairs": "qk",
        }  # fmt: skip
        self.how = SimpleNamespace(**defaults | changes)
        self.widths = [WIDTH, WIDTH // self.how.shared, WIDTH // self.how.shared]
        if self.how.packed:
            self.qkv = nn.Linear(WIDTH, sum(self.widths))
        else:
            self.query, self.key, self.value = (nn.Linear(WIDTH, width) for width in self.widths)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, real):
        how = self.how
        parts = (
            self.qkv(x).split(self.widths, -1) if how.packed else (self.query(x), self.key(x), self.value(x))
        )
        counts = how.heads, how.heads // how.shared, how.heads // how.shared
        q, k, v = map(how.split, parts, counts)
        q, k, v = how.turn(q), how.turn(k), how.turn_values(v)
        q, k = ({"q": q, "k": k}[name] for name in how.pairs)
        if how.tiled:
            k, v = (t.repeat(1, how.shared, 1, 1) for t in (k, v))
        elif how.shared > 1 and not how.fused:
            k, v = (t.repeat_interleave(how.shared, 1) for t in (k, v))
        mixed = (self.fused if how.fused else self.written)(q, k, v, real)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def fused(self, q, k, v, real):
        how = self.how
        mask = how.keep and how.keep(real)
        if how.bias:
            mask = how.bias(real) if mask is None else torch.where(mask, how.bias(real), -math.inf)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=how.scale, enable_gqa=how.shared > 1)

    def written(self, q, k, v, real):
        how = self.how
        scores = q @ k.mT
        scores = scores * how.scale
        if how.bias:
            scores = scores + how.bias(real)
        if how.times:
            scores = scores * how.times(real)
        if how.keep:
            scores = scores.masked_fill(~how.keep(real), -1e9)
        weights = scores.softmax(how.axis)
        if how.after:
            weights = weights * how.after(real)
        return weights @ v


def findings(reference, port, *inputs):
    """Each argument is a model, or the switches of an `Attention`."""
    models = [Attention(**side).eval() if isinstance(side, dict) else side for side in (reference, port)]
    report = xcheck.compare(*models, *(inputs or (X, REAL)), weights="copy")
    assert report.verdict == "diverged", report
    return report.findings


def confirmed(cause, reference, port, *inputs):
    """The only finding, which must confirm this cause."""
    found = findings(reference, port, *inputs)
    assert [(one.cause, one.confirmed) for one in found] == [(cause, True)], found
    assert found[0].fixed_error < 2e-6
    return found[0]


def code_of(finding):
    return finding.code[finding.lines[0]]
