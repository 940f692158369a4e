"""Mistakes of set-up, bad input, and what a comparison leaves behind."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xcheck
from ports import assert_clean, compare, net, normal


def model():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))


def test_training_mode_is_said_first():
    report = compare(model().eval(), model(), normal(6, 8))
    assert str(report).splitlines()[1] == "set-up: the port was left in training mode"
    assert [finding.cause for finding in report.findings] == ["train-mode"]


def test_randomness_on_both_sides_is_inconclusive():
    report = compare(lambda x: x + torch.randn(8), lambda x: x + torch.randn(8).flip(0), normal(6, 8))
    assert report.verdict == "inconclusive"
    assert "does not repeat itself" in report.warnings[0]


def test_a_side_with_hidden_state_is_not_equivalent():
    calls = iter(range(100))
    report = compare(lambda x: torch.tanh(x), lambda x: torch.tanh(x) + next(calls), normal(6, 8))
    assert report.verdict != "equivalent"
    assert "does not repeat itself" in report.warnings[0]


def test_a_mask_that_masks_nothing():
    report = compare(
        lambda x, mask: torch.mul(x, mask), lambda x, mask: torch.clone(x), normal(2, 8), np.ones((2, 8), int)
    )
    assert report.warnings == ("input 1 is all 1: a mask that masks nothing cannot show every fault",)


def test_a_value_that_leaves_the_framework_is_no_false_alarm():
    report = compare(
        lambda x: torch.tanh(x / x.max()), lambda x: torch.tanh(x / x.max().item()), normal(6, 8)
    )
    assert report.verdict == "inconclusive"


def test_the_callers_models_and_random_state_are_unchanged():
    reference, port = model(), model()
    reference(torch.ones(2, 8) * torch.arange(2)[:, None]).sum().backward()
    before = copy.deepcopy([reference.state_dict(), port.state_dict(), reference[0].weight.grad])
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    compare(reference, port, normal(6, 8))
    torch.testing.assert_close(
        [reference.state_dict(), port.state_dict(), reference[0].weight.grad], before, rtol=0, atol=0
    )
    assert reference.training and port[0].weight.grad is None
    assert torch.equal(torch.get_rng_state(), states[0]) and (np.random.get_state()[1] == states[1]).all()


def test_an_exception_names_the_side_and_the_users_frames():
    def broken(x):
        return torch.tanh(x) @ torch.ones(3)

    with pytest.raises(xcheck.XcheckError) as caught:
        compare(broken, torch.nn.Tanh(), normal(6, 8))
    first, frame = str(caught.value).splitlines()
    assert first.startswith("the reference raised RuntimeError")
    assert frame.endswith("return torch.tanh(x) @ torch.ones(3)")


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ((), "no array"),
        ((np.full(3, np.nan),), "NaN"),
        ((np.full(3, np.inf),), "infinity"),
        ((np.zeros((0, 8)),), "empty"),
        ((np.array(["a"]),), "only numbers"),
    ],
)
def test_bad_inputs(inputs, words):
    with pytest.raises(xcheck.XcheckError, match=words):
        compare(nn.Tanh(), nn.Tanh(), *inputs)


def test_keyword_inputs_tensors_and_nested_outputs():
    def forward(m, ids, *, mask):
        h = m.table(ids) * mask[..., None]
        return {"states": [h, F.gelu(h)], "pooled": h.mean(1)}

    models = [net(forward, table=nn.Embedding(9, 4)) for _ in range(2)]
    ids = torch.arange(8).reshape(2, 4)
    assert_clean(compare(*models, ids, kwargs={"mask": ids % 3 > 0}))


def test_outputs_of_one_side_only_are_listed():
    report = compare(lambda x: {"y": torch.tanh(x), "extra": x.sum(0)}, nn.Tanh(), normal(6, 8))
    assert_clean(report)
    assert report.not_compared == ("the outputs extra that only reference returns",)


def test_assert_equivalent():
    assert xcheck.assert_equivalent(nn.Tanh(), lambda x: torch.tanh(x), normal(6, 8)).verdict == "equivalent"
    with pytest.raises(AssertionError, match="diverged"):
        xcheck.assert_equivalent(nn.Tanh(), nn.Sigmoid(), normal(6, 8))


def test_a_fast_path_that_changes_the_result_is_the_runtimes_fault():
    def port(x):
        return torch.tanh(x) * (1.0 if torch.is_grad_enabled() else 1.1)

    [finding] = compare(nn.Tanh(), port, normal(6, 8)).findings
    assert (finding.side, finding.cause) == ("port", "optimised-run")
