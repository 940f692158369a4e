import math

import numpy as np
import pytest
import torch
from torch import nn

from attention_models import REAL, TIME, WIDTH, X, causal, code_of, confirmed, findings, rotary

IDS = np.random.default_rng(1).integers(0, 20, REAL.shape)


def angles(x, base=10000.0):
    return torch.outer(torch.arange(x.shape[-2]), base ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1]))


def by_halves(spread=lambda a: a.repeat(1, 2), sign=1):
    def turn(x):
        a, b = x.chunk(2, -1)
        return x * spread(angles(x)).cos() + torch.cat([-b, a], -1) * spread(sign * angles(x)).sin()

    return turn


def by_complex_numbers(x):
    turns = torch.polar(torch.ones_like(angles(x)), angles(x))
    return torch.view_as_real(torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2))) * turns).flatten(
        -2
    )


ROTATIONS = {
    "base": (rotary(500000), "use base 500000, and the reference's base 10000"),
    "pairing": (rotary(interleaved=True), "use pairs (2j, 2j + 1), and the reference's pairs (j, j + d/2)"),
    "complex": (by_complex_numbers, "use pairs (2j, 2j + 1), and"),
    "part": (rotary(share=0.5), "use 4 features, and the reference's 8 features"),
    "backward": (by_halves(sign=-1), "a step of -1"),
    "mixed tables": (by_halves(lambda a: a.repeat_interleave(2, -1)), "do not rotate those pairs"),
    "missing": (lambda x: x, "the port does not"),
}


@pytest.mark.parametrize(
    ("name", "packed"), [*((name, False) for name in ROTATIONS), ("pairing", True), ("missing", True)]
)
def test_rotary(name, packed):
    turn, words = ROTATIONS[name]
    both = {"keep": causal, "packed": packed}
    found = findings(both | {"turn": by_halves(), "fused": True}, both | {"turn": turn})
    assert {(one.cause, one.confirmed) for one in found} == {("position-encoding", True)}
    assert words in found[0].summary


@pytest.mark.parametrize("packed", [False, True])
def test_rotated_values(packed):
    both = {"turn": rotary(), "packed": packed}
    found = confirmed("position-encoding", both, both | {"turn_values": rotary()})
    assert "the port applies rotary positions" in found.summary


def test_rotary_offset():
    found = confirmed("position-encoding", rotary(), rotary(offset=1), torch.tensor(X))
    assert found.fix == "use positions from 0"
    assert "pair = [" in code_of(found)


def sinusoids(interleaved=True, base=10000.0, fewer=0):
    table = torch.outer(torch.arange(TIME), base ** -(torch.arange(WIDTH // 2) / (WIDTH // 2 - fewer)))
    waves = [table.sin(), table.cos()]
    return torch.stack(waves, -1).flatten(-2) if interleaved else torch.cat(waves, -1)


class Embedder(nn.Module):
    def __init__(self, embed, learned=False):
        super().__init__()
        self.words, self.embed = nn.Embedding(20, WIDTH), embed
        self.places = nn.Embedding(12, WIDTH) if learned else None
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, ids, real):
        return self.norm(self.embed(self.words(ids), self.places, real))


def adding(table):
    return lambda x, *_: x * math.sqrt(WIDTH) + table


SINUSOIDS = {
    "halves": (
        adding(sinusoids(False)),
        "sines and cosines in two halves, and the reference's sines and cosines interleaved",
    ),
    "base": (adding(sinusoids(base=1000)), "base 1000, and the reference's base 10000"),
    "exponent": (adding(sinusoids(fewer=1)), "base 1847"),
    "missing": (lambda x, *_: x * math.sqrt(WIDTH), "the port does not"),
    "before the scale": (lambda x, *_: (x + sinusoids()) * math.sqrt(WIDTH), "at another step"),
}


@pytest.mark.parametrize(("embed", "words"), SINUSOIDS.values(), ids=SINUSOIDS)
def test_sinusoids(embed, words):
    models = Embedder(adding(sinusoids())).eval(), Embedder(embed).eval()
    assert words in confirmed("position-encoding", *models, IDS, REAL).summary


LEARNED = {
    "looked up": lambda x, places, real: x + places(torch.arange(TIME) + 2),
    "sliced": lambda x, places, real: x + places.weight[2 : TIME + 2],
    "counted": lambda x, places, real: x + places(real.cumsum(1) * real + 1),
}


@pytest.mark.parametrize("embed", LEARNED.values(), ids=LEARNED)
def test_learned_table_read_from_another_row(embed):
    models = [
        Embedder(how, learned=True).eval() for how in (lambda x, places, _: x + places.weight[:TIME], embed)
    ]
    assert confirmed("position-encoding", *models, IDS, REAL).fix == "use rows 0 to 6"


def test_forgotten_embedding_scale_is_not_about_positions():
    models = Embedder(adding(sinusoids())).eval(), Embedder(lambda x, *_: x + sinusoids()).eval()
    assert "position-encoding" not in {one.cause for one in findings(*models, IDS, REAL)}
