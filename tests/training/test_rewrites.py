"""A fault that is caught alone stays caught beside any harmless rewrite."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ports import assert_clean, only
from steps import X, mlp, train


@dataclass(frozen=True)
class Recipe:
    adam: bool = False
    dropout: bool = False
    rate: float = 0.05
    momentum: float = 0.9
    decay: float = 0.01
    clip: float = 50.0
    """Above every real gradient."""
    smoothing: float = 0.1
    anneal: int = 2
    """A term of the loss grows for this many steps."""
    decay_in_loss: bool = False
    loss_scale: float = 1.0
    parts: int = 1
    by_grad: bool = False

    def make_step(self, model):
        parameters, counter = list(model.parameters()), iter(range(100))
        if self.adam:
            optimizer = torch.optim.Adam(parameters, self.rate / 10, (self.momentum, 0.99))
        else:
            optimizer = torch.optim.SGD(parameters, self.rate, self.momentum)

        def step(x, y):
            model.train()
            share, total = 0.1 * min(next(counter), self.anneal), 0.0
            optimizer.zero_grad()
            for part, labels in zip(x.chunk(self.parts), y.chunk(self.parts), strict=True):
                logits = model(part)
                loss = F.cross_entropy(logits, labels, label_smoothing=self.smoothing)
                loss = (loss + share * logits.square().mean()) / self.parts
                total += loss.item()
                if self.decay_in_loss:
                    loss = loss + self.decay / 2 / self.parts * sum(p.square().sum() for p in parameters)
                if self.by_grad:
                    for p, g in zip(
                        parameters, torch.autograd.grad(loss * self.loss_scale, parameters), strict=True
                    ):
                        p.grad = g if p.grad is None else p.grad + g
                else:
                    (loss * self.loss_scale).backward()
            for p in parameters:
                p.grad = p.grad / self.loss_scale + (not self.decay_in_loss) * self.decay * p.detach()
            nn.utils.clip_grad_norm_(parameters, self.clip)
            optimizer.step()
            return total

        return step


FAULTS = [
    {"clip": 1e9},
    {"clip": 20.0},
    {"momentum": 0.8},
    {"rate": 0.051},
    {"decay": 0.02},
    {"smoothing": 0.0},
    {"anneal": 1},
]
REWRITES = [
    {"decay_in_loss": True},
    {"loss_scale": 1024.0},
    {"loss_scale": 2.5},
    {"by_grad": True},
    {"parts": 2},
]


def check(reference, port):
    models = [mlp(*[nn.Dropout(0.25)] * recipe.dropout) for recipe in (reference, port)]
    return train(reference.make_step, port.make_step, models, steps=3)


@pytest.mark.parametrize("seed", range(len(FAULTS)))
def test_a_fault_stays_caught_beside_harmless_rewrites(seed):
    draw = random.Random(seed)
    plain = Recipe(adam=draw.random() < 0.5, dropout=draw.random() < 0.5)
    # Micro-batches draw other masks than the whole batch does.
    chosen = draw.sample(REWRITES[: len(REWRITES) - plain.dropout], 2)
    rewritten = replace(plain, **chosen[0] | chosen[1])
    reference, port = (plain, rewritten) if seed % 3 else (rewritten, plain)
    assert_clean(check(reference, port))
    assert check(plain, replace(plain, **FAULTS[seed])).verdict == "diverged"
    assert check(reference, replace(port, **FAULTS[seed])).verdict == "diverged"


@pytest.mark.parametrize("in_reference", [False, True])
def test_a_clip_is_named_beside_a_decay_in_the_loss(in_reference):
    reference, port = (Recipe(decay_in_loss=is_in_loss) for is_in_loss in (in_reference, not in_reference))
    report = check(reference, replace(port, clip=1e9))
    assert only(report).cause == "gradient-clipping" and "in its loss" in report.notes[-1]


def test_a_rewrite_that_cannot_be_undone_is_a_doubt():
    def lasso(is_in_loss):
        def make_step(model):
            optimizer = torch.optim.SGD(model.parameters(), 0.05)

            def step(x, y):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                (loss + is_in_loss * 0.01 * sum(p.abs().sum() for p in model.parameters())).backward()
                for p in model.parameters():
                    p.grad += (not is_in_loss) * 0.01 * p.detach().sign()
                optimizer.step()
                return loss

            return step

        return make_step

    report = train(lasso(False), lasso(True))
    assert report.verdict == "inconclusive" and "train alike on this batch" in report.doubts[0]


def test_a_decay_in_the_loss_hides_no_loss_that_differs_on_other_inputs():
    def regression(loss_of, is_in_loss):
        def make_step(model):
            optimizer = torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.01 * (not is_in_loss))

            def step(x, y):
                optimizer.zero_grad()
                loss = loss_of(model(x), y)
                penalty = 0.005 * sum(p.square().sum() for p in model.parameters())
                (loss + penalty if is_in_loss else loss).backward()
                optimizer.step()
                return loss

            return step

        return make_step

    targets = X[:, :3] / 10
    reference = regression(lambda x, y: F.huber_loss(x, y, delta=3.0), False)
    for is_in_loss in (False, True):
        port = regression(lambda x, y: F.mse_loss(x, y) / 2, is_in_loss)
        assert train(reference, port, y=targets).verdict == "diverged"
