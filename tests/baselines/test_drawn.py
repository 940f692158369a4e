"""Telling a new random draw from a change, on arrays alone."""

import numpy as np
import pytest

from xcheck.baselines.checkpoints import Files
from xcheck.baselines.drawn import Values

SHAPES = (1,), (3,), (8,), (2, 8), (16, 16), (4, 3, 8, 8)
RAMP = np.arange(16) / 16


@pytest.fixture
def random():
    return np.random.default_rng(0)


def kinds(stored, today, **evidence):
    return {name: each.kind for name, each in Values(stored, today, **evidence).differences().items()}


def padded(random):
    return np.arange(32) < random.integers(1, 33, (8, 1))


@pytest.mark.parametrize("is_seeded", [True, False])
@pytest.mark.parametrize("law", ["normal", "uniform", "lognormal"])
def test_new_draws_pass(random, law, is_seeded):
    def draw(_=0):
        return {str(shape): getattr(random, law)(size=shape).astype(np.float32) for shape in SHAPES}

    for _ in range(10):
        assert set(kinds(draw(), draw(), **({} if is_seeded else {"rebuild": draw})).values()) == {"drawn"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, _: 255 * x, "is 255 times the baseline's"),
        (lambda x, _: 2 * x - 1, "is 2 times the baseline's, plus -1"),
        (lambda x, _: x.T, "in another order"),
        (lambda x, _: 0 * x, "is all 0"),
        (lambda x, _: x[:8], "has shape (8, 16)"),
        (lambda x, _: (x > 0).astype(int), "is int64"),
        (lambda x, _: np.where(x == x.max(), np.nan, x), "NaN"),
        (lambda x, _: np.where(x == x.max(), 0, x), "differs in 1 of 256 places"),
        (lambda x, random: x + random.normal(0, 0.02, x.shape), "not as noise would"),
        (lambda x, random: random.uniform(-2, 2, x.shape), "another distribution"),
    ],
)
def test_a_change_is_described(random, change, words):
    x = random.uniform(-1, 1, (16, 16))
    [found] = Values({"x": x}, {"x": change(x, random)}).differences().values()
    assert found.kind == "changed" and words in found.words


@pytest.mark.parametrize(
    ("then", "now", "kind"),
    [
        (1e4**-RAMP, 5e5**-RAMP, "changed"),
        (np.sin(np.arange(64) / 3), np.sin(np.arange(64) / 7), "changed"),
        ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225], "changed"),
        ([1e-5], [1e-6], "changed"),
        (np.eye(8), np.eye(8)[::-1], "changed"),
        ([0.123456, 0.654321], [0.734561, 0.265432], "unsure"),
        ([1, 1e-6], [1, 2e-6], "unsure"),
        (1e4**-RAMP, 1e4**-RAMP * (1 + 2e-7), None),
    ],
)
def test_tables_are_no_draws(then, now, kind):
    assert kinds({"x": np.float32(then)}, {"x": np.float32(now)}).get("x") == kind


def test_small_draws(random):
    for then, now in random.normal(size=(20, 2, 8, 8)):
        assert kinds({"x": then}, {"x": now / 10}) == {"x": "changed"}
        assert kinds({"x": then[0]}, {"x": now[0]}) == {"x": "unsure"}
        assert kinds({"x": then[0]}, {"x": now[0]}, is_stream_new=True) == {"x": "drawn"}


def test_every_part_of_a_number_counts():
    assert kinds({"x": np.exp(1j * RAMP)}, {"x": np.exp(-1j * RAMP)}) == {"x": "changed"}
    assert kinds({"x": RAMP}, {"x": RAMP * (1 + 1e-8)}) == {"x": "unsure"}
    assert kinds({"x": RAMP.astype(np.float32) / 3}, {"x": RAMP / 3}) == {}


def test_a_stream_that_has_not_changed_explains_nothing(random):
    same, then, now, again = random.normal(size=(4, 8, 8))
    stored, today = {"same": same, "x": then}, {"same": same, "x": now}
    assert kinds(stored, today) == {"x": "changed"}
    assert kinds({"x": then}, {"x": now}, steady={"same": same}) == {"x": "changed"}
    assert kinds(stored, {"same": then, "x": same}) == {"same": "changed", "x": "changed"}
    assert kinds(stored | {"same": 50 * same}, today | {"same": 50 * same}) == {"x": "unsure"}
    assert kinds(stored, today, rebuild=lambda _: {"same": same, "x": again}) == {"x": "drawn"}


def test_a_checkpoint_is_no_draw(random, tmp_path):
    backbone, then, now = random.normal(size=(3, 8, 8))
    np.savez(file := tmp_path / "weights.npz", backbone=backbone.T.copy())
    files = {"files": lambda: Files([file])}
    assert kinds({"x": backbone}, {"x": now}, files=lambda: Files(nearby=[file])) == {"x": "unsure"}
    assert kinds({"x": backbone}, {"x": now}, **files) == {"x": "changed"}
    assert kinds({"x": then}, {"x": backbone}, **files) == {"x": "unsure"}
    assert kinds({"x": backbone, "head": then}, {"x": backbone, "head": now}, **files) == {"head": "drawn"}


def test_data_with_a_pattern(random):
    def draw(_=0):
        return {"x": random.normal(size=(8, 32)), "mask": padded(random), "label": random.integers(0, 2, 3)}

    for _ in range(20):
        assert set(kinds(draw(), draw(), rebuild=draw, is_data=True).values()) == {"drawn"}
    assert kinds(draw(), draw(), is_data=True)["mask"] == "unsure"


def test_unseeded_noise_hides_no_change_beside_it(random):
    def draw(phase):
        return {"x": np.sin(np.arange(256) / 3 + phase) + random.normal(0, 0.05, 256), "n": np.array([phase])}

    assert set(kinds(draw(0), draw(0), rebuild=lambda _: draw(0), is_data=True).values()) == {"drawn"}
    found = kinds(draw(0), draw(1), rebuild=lambda _: draw(1), is_data=True)
    assert found == {"x": "changed", "n": "unsure"}
