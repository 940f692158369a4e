"""The decoder in PyTorch, written for inference: fused kernels and in-place updates."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Args(NamedTuple):
    vocab: int = 43
    dim: int = 32
    n_layer: int = 3
    n_head: int = 6
    n_kv: int = 2
    d_head: int = 8
    d_ff: int = 56
    window: int = 5
    max_len: int = 16
    theta: float = 5e4
    cap: float = 30.0
    attn_drop: float = 0.0


def rope(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    return x * cos + torch.cat((-hi, lo), -1) * sin


class Attn(nn.Module):
    def __init__(self, a):
        super().__init__()
        self.a = a
        self.wq = nn.Linear(a.dim, a.n_head * a.d_head, False)
        self.wk = nn.Linear(a.dim, a.n_kv * a.d_head, False)
        self.wv = nn.Linear(a.dim, a.n_kv * a.d_head, False)
        self.wo = nn.Linear(a.n_head * a.d_head, a.dim, False)

    def forward(self, x, cos, sin, mask):
        a, (b, t, _) = self.a, x.shape
        q, k, v = (w(x).view(b, t, -1, a.d_head).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k = rope(q, cos, sin), rope(k, cos, sin)
        k, v = (z.repeat_interleave(a.n_head // a.n_kv, 1) for z in (k, v))
        y = F.scaled_dot_product_attention(q, k, v, mask, a.attn_drop * self.training)
        return self.wo(y.transpose(1, 2).reshape(b, t, -1))


class Block(nn.Module):
    def __init__(self, a):
        super().__init__()
        self.n1 = nn.RMSNorm(a.dim, 1e-5)
        self.attn = Attn(a)
        self.n2 = nn.RMSNorm(a.dim, 1e-5)
        self.gate_up = nn.Linear(a.dim, 2 * a.d_ff, False)
        self.down = nn.Linear(a.d_ff, a.dim, False)

    def forward(self, x, *context):
        x = self.attn(self.n1(x), *context).add_(x)
        g, u = self.gate_up(self.n2(x)).chunk(2, -1)
        return self.down(F.silu(g) * u).add_(x)


class LM(nn.Module):
    def __init__(self, a):
        super().__init__()
        self.a = a
        self.tok = nn.Embedding(a.vocab, a.dim)
        self.blocks = nn.ModuleList([Block(a) for _ in range(a.n_layer)])
        self.norm = nn.RMSNorm(a.dim, 1e-5)
        self.head = nn.Linear(a.dim, a.vocab, False)
        inv_freq = a.theta ** (-torch.arange(0, a.d_head, 2) / a.d_head)
        self.register_buffer("angles", torch.outer(torch.arange(a.max_len), inv_freq).repeat(1, 2), False)

    def forward(self, idx):
        a, t = self.a, idx.size(1)
        cos, sin = self.angles[:t].cos(), self.angles[:t].sin()
        mask = torch.ones(t, t, dtype=torch.bool).tril_().triu_(1 - a.window)
        x = self.tok(idx)
        for block in self.blocks:
            x = block(x, cos, sin, mask)
        logits = self.head(self.norm(x))
        return logits.div_(a.cap).tanh() * a.cap


def build():
    torch.manual_seed(0)
    return LM(Args())
