"""Remembered answers are those that a new process would give."""

import numpy as np
import pytest

from xcheck.case.load import load_case
from xcheck.checks import Wishes, check
from xcheck.tape.precision import Precision
from xcheck.watching.keeping import KeepingPool, KeepingWorker
from xcheck.watching.memory import MOST_BYTES, Memory
from xcheck.watching.session import Session

SIDE = """
    import torch
    from torch import nn

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), nn.{act}, nn.Dropout(0.25), nn.Linear(6, 1)).eval()

    def make_step(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.01, {betas})

        def step(x):
            optimizer.zero_grad()
            loss = model.train()(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        return step
"""
CASE = """
    reference: {model: reference.py:build, step: reference.py:make_step}
    port: {model: port.py:build, step: port.py:make_step}
    inputs: x.npy
    steps: 4
    weights: copy
"""


def test_rechecks_of_training_equal_plain_checks(write, tmp_path, pool, monkeypatch):
    right = {"act": "GELU()", "betas": (0.9, 0.999)}
    write("reference.py", SIDE.format(**right))
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(8, 4)).astype("float32"))
    path, calls, call = str(write("case.yaml", CASE)), [], KeepingWorker._call
    monkeypatch.setattr(KeepingWorker, "_call", lambda *args: calls.append(args[1]) or call(*args))
    with KeepingPool(60) as keeping:
        session = Session(keeping, lambda: [(path, load_case)], lambda *args: check(*args, Wishes()), set())
        for change in ({}, {"betas": (0.8, 0.999)}, {"act": "GELU('tanh')"}, {"act": "GELU('tanh')"}, {}):
            write("port.py", SIDE.format(**right | change))
            calls.clear()
            session.refresh()
            [report], plain = session.reports(), check(load_case(path), pool, Wishes())
            assert report.verdict == ("diverged" if change else "equivalent"), str(report)
            assert str(report) == str(plain)
        assert len(set(calls)) == 2  # Only the port's side and its trainer.
        assert not keeping.erratic


class Machine:
    """Answers with all the state that a real side's answer may depend on."""

    def __init__(self):
        self.precision, self.tape, self.course = Precision(), None, None

    def call(self, at, method, *args):
        told = (method, self.precision, *args)
        if method == "use":
            [self.precision] = args
        elif method in ("begin", "end"):
            self.course = (told,) if args else None
        elif method in ("replay", "impose"):
            self.tape += (told,) * (method == "impose")
            return self.tape, told
        elif at:
            self.course += (told,)
            self.tape = self.course if method == "record" else self.tape
            return self.course
        else:
            assert self.course is None
            self.tape = (told,) if method == "record" else self.tape
            return told
        return None


def script(draw):
    def coin():
        return int(draw.integers(2))

    for _ in range(4):
        yield 0, "record", coin()
        yield from [(0, "use", Precision("tf32" if coin() else "own"))] * coin()
        yield 0, draw.choice(["record", "run", "impose", "replay"]).item(), coin()
        for _ in range(2):
            yield 1, "begin", coin()
            yield from ((1, "turn", coin()) for _ in range(draw.integers(3)))
            yield 0, "replay", coin()
        yield from [(1, "record", coin()), (1, "impose", coin())][: 1 + coin()]
        yield from [(1, "begin", 0), (1, "replay", coin()), (1, "turn", coin()), (1, "end"), (1, "replay", 2)]


@pytest.mark.parametrize("limit", [MOST_BYTES, 3000, 300])
def test_any_order_of_calls_within_any_limit(limit):
    live = Machine()
    memory = Memory(lambda *args: live.call(0, *args), limit)
    memory.add(lambda *args: live.call(1, *args))
    for seed in [*range(30), *range(30)]:
        memory.restart()
        fresh = Machine()
        for call in script(np.random.default_rng(seed)):
            assert memory.call(*call) == fresh.call(*call)
        assert sum(answer.size for answer in memory._answers.values()) <= limit
    assert memory.is_sound


def test_a_side_that_does_not_repeat_itself_is_noticed():
    answers = iter(range(9))
    memory = Memory(lambda *_: next(answers))
    assert [memory.call(0, "record", x) for x in "aba"] == [0, 1, 0]
    assert memory.is_sound
    memory.call(0, "replay")
    assert not memory.is_sound
