"""What a warm-up or a tiny rate hides in the case's own steps."""

import re

import keras
import optax
import pytest
import torch
from flax import nnx

import xcheck
from other_steps import Flax, flax_stepping, in_keras
from ports import assert_clean, only
from steps import X, Y, averaging, mlp, scheduled, stepping, train, with_average
from xcheck.training import warmup


def adamw(decay=0.01, peak=5e-5, length=100, after=lambda t: 1, spared=()):
    def optimizer_of(model):
        named = list(model.named_parameters())
        groups = [{"params": [p], "weight_decay": decay * (name not in spared)} for name, p in named]
        return torch.optim.AdamW(groups, peak)

    return stepping(optimizer_of=scheduled(optimizer_of, lambda t: t / length if t < length else after(t)))


def test_the_same_warm_up_is_followed_to_its_end():
    report = train(adamw(), adamw())
    assert_clean(report)
    assert not report.not_compared


@pytest.mark.parametrize(
    ("port", "cause", "steps"),
    [
        (adamw(decay=0), "weight-decay-scope", range(5, 10)),
        (adamw(spared=["2.bias"]), "weight-decay-scope", range(5, 10)),
        (adamw(decay=0.012), "weight-decay-rate", range(5, 30)),
        (adamw(peak=1e-4, length=200), "lr-schedule", [101]),
        (adamw(after=lambda t: (100 / t) ** 0.5), "lr-schedule", [101]),
    ],
)
def test_a_setting_that_the_first_steps_hide(port, cause, steps):
    finding = only(train(adamw(), port))
    assert finding.cause == cause and finding.step in steps and finding.probe


def test_a_decay_of_one_unit_a_step():
    reference, port = (adamw(decay, peak=5e-6, length=0) for decay in (0.01, 0))
    assert only(train(reference, port)).cause == "weight-decay-scope"


def test_a_warm_up_that_is_too_long_to_follow_says_how_many_steps_it_needs(monkeypatch):
    monkeypatch.setattr(warmup, "_BUDGETS", dict.fromkeys((False, True), (20, 2**30)))
    reference, port = (adamw(decay, peak=1e-5, length=100) for decay in (0.01, 0))
    report = train(reference, port)
    assert report.verdict == "inconclusive" and "too small to show a weight decay" in report.doubts[0]
    needed = int(re.search(r"`steps: (\d+)`", report.doubts[0])[1])
    assert train(reference, port, steps=needed).verdict == "diverged"


def test_momentum_is_not_taken_for_a_warm_up():
    def ending(rate):
        return scheduled(lambda m: torch.optim.SGD(m.parameters(), 0.05, 0.9), lambda t: rate if t > 7 else 1)

    assert_clean(train(stepping(optimizer_of=ending(1)), stepping(optimizer_of=ending(0)), steps=8))


def test_an_average_that_a_tiny_rate_leaves_where_it_is():
    models = with_average()
    for model in models:
        model.slow.load_state_dict(model.fast.state_dict())
    slow, fast = (averaging(adamw(peak=1e-8), share) for share in (0.01, 0.001))
    assert_clean(train(slow, slow, models))
    assert only(train(slow, fast, models)).cause == "average-decay"


def in_optax(decay):
    optimizer = optax.adamw(optax.linear_schedule(0, 5e-5, 100), weight_decay=decay)
    return Flax(0.0), flax_stepping(lambda model: nnx.Optimizer(model, optimizer, wrt=nnx.Param))


def with_keras(decay):
    rate = keras.optimizers.schedules.PolynomialDecay(0.0, 100, 5e-5)
    return in_keras(0.0, keras.optimizers.AdamW(rate, decay, epsilon=1e-30)), "train_on_batch"


@pytest.mark.parametrize(("port", "epsilon"), [(in_optax, 1e-8), (with_keras, 1e-30)])
def test_a_hidden_decay_across_frameworks(port, epsilon):
    def check(decay):
        model, make_step = port(decay)
        rising = scheduled(
            lambda m: torch.optim.AdamW(m.parameters(), 5e-5, eps=epsilon), lambda t: min(t / 100, 1)
        )
        steps = stepping(optimizer_of=rising), make_step
        return xcheck.compare(mlp().eval(), model, X, step=steps, targets=Y, steps=3, weights="copy")

    assert_clean(check(0.01))
    assert only(check(0.004)).cause.startswith("weight-decay")
