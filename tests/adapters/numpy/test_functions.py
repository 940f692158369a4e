import copy
import functools
import inspect
import math
import pickle
import random

import numpy as np
import pytest
from scipy import special

from xcheck.tape.protocol import Inputs, Replay
from xcheck_numpy.functions import FunctionSide

X = np.random.default_rng(1).normal(size=(4, 5, 3)).astype(np.float32)
OTHER = np.random.default_rng(2).normal(size=X.shape).astype(np.float32)
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
TRUTH, GUESS = np.random.default_rng(3).integers(0, 3, (2, 40))


def record(function, *args, **kwargs):
    side = FunctionSide(function)
    return side, side.record(Inputs(args, kwargs), {})


def replay(side, tape, *arrays, **options):
    feeds = dict(zip(tape.inputs.values(), arrays, strict=False))
    (result,) = side.replay(
        [Replay(tuple(range(len(tape.nodes))), feeds, tuple(tape.outputs.values()), **options)]
    )
    assert result.error is None
    return result


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}"


def normalise(x):
    x = np.asarray(x, dtype=np.float32) / 255
    x = x - MEAN
    return (x / [0.229, 0.224, 0.225]).astype("float32").transpose(0, 2, 1)


def caffe(x):
    assert isinstance(x, np.ndarray)
    x = x[..., ::-1]
    x[..., 0] -= 103.939
    x[..., 1] *= 0.5
    return x


def written_through_views(x):
    y = x * 2
    row, flat = y[1], y.reshape(-1)
    row.T[0] += 1
    flat[::2] = np.tanh(flat[::2])
    return row + y[0]


def changed_by_calls(x):
    y = copy.deepcopy(x)
    y.sort(axis=1)
    np.clip(y, -1, 1, out=y)
    y[y < 0] = 0.25
    np.add.at(y, [0, 0], x[1])
    np.divide(y, x, out=y, where=x > 0.5)
    y -= np.float64(0.1)
    return y


def accumulated(x):
    total, peak = np.zeros(3, np.float32), x.max()
    for image in x:
        total += image.mean(0)
        peak += image.std()
    return total / peak


def several_results(x):
    low, high = np.split(x, [1], axis=-1)
    low *= 3
    return np.concatenate([high, low], -1) + x * np.linalg.svd(x[0]).S


def spectrum(x):
    return np.abs(np.fft.rfft(x, axis=1))


def python_float(x):
    return float(np.mean([np.square(image).sum() for image in x]))


def filled(x):
    means = np.zeros(3)
    for channel in range(3):
        means[channel] = x[..., channel].mean()
    return means * np.eye(3)[x.argmax(-1)]


def item(x):
    return np.einsum("abc,abd->", x, x).item()


TRACED = [normalise, caffe, written_through_views, changed_by_calls, accumulated, several_results, spectrum]


@pytest.mark.parametrize("function", [*TRACED, python_float, filled, item])
def test_a_tape_follows_the_function_op_by_op(function):
    side, tape = record(function, X)
    assert "opaque" not in {node.kind for node in tape.nodes}
    assert all(node.lines[0].startswith(__file__) for node in tape.nodes)
    assert tape.escapes == ()
    np.testing.assert_allclose(tape.values[tape.outputs[""]], function(X.copy()), rtol=1e-6)
    np.testing.assert_allclose(replay(side, tape, OTHER).values[0], function(OTHER.copy()), rtol=1e-5)
    for at, node in enumerate(tape.nodes):
        (alone,) = side.replay([Replay((at,), {}, node.outputs)])
        for value, tensor in zip(alone.values, node.outputs, strict=True):
            np.testing.assert_allclose(value, tape.values[tensor], rtol=1e-6)
    assert pickle.loads(pickle.dumps(tape)).nodes == tape.nodes


@pytest.mark.parametrize("function", [normalise, caffe, written_through_views, changed_by_calls, spectrum])
def test_the_twin_is_true_float64(function):
    side, tape = record(function, X)
    x = X.astype(np.float64)
    h = x * 2.0**-22 * np.random.default_rng(0).uniform(-1, 1, x.shape)
    runs = [replay(side, tape, at, wide=True) for at in (x + h, x - h, x)]
    above, below, centre = (run.values[0] for run in runs)
    assert all(run.exact for run in runs)
    assert np.linalg.norm(above + below - 2 * centre) < 1e-11 * np.linalg.norm(centre)


def test_nodes_have_kinds_arguments_and_lines():
    _, tape = record(normalise, X)
    assert [node.kind for node in tape.nodes] == ["move", "div", "sub", "div", "cast", "move"]
    assert tape.nodes[1].args == {"x2": 255}
    assert tape.nodes[2].lines == (line_of(normalise, "MEAN"),)
    np.testing.assert_array_equal(tape.values[tape.nodes[2].inputs[1]], MEAN)
    assert record(lambda x: x.mean(1, keepdims=True), X)[1].nodes[0].args == {"axis": 1, "keepdims": True}


def test_a_cast_to_16_bits_rounds_unless_unrounded():
    side, tape = record(lambda x: x.astype(np.float16).astype(np.float32), X)
    assert tape.narrow == {tape.nodes[0].outputs[0]: "float16"}
    np.testing.assert_array_equal(replay(side, tape, wide=True).values[0], X.astype(np.float16))
    np.testing.assert_array_equal(replay(side, tape, wide=True, unrounded=True).values[0], X)


def macro_recall(truth, guess, classes):
    recalls = [np.sum((guess == c) & (truth == c)) / np.sum(truth == c) for c in range(classes)]
    return {"recall": float(np.mean(recalls)), "classes": classes, "name": "macro"}


def test_a_metric_of_integers():
    side, tape = record(macro_recall, np.array([0, 0, 0, 1]), np.array([0, 1, 1, 1]), classes=2)
    assert tape.values[tape.outputs["recall"]] == pytest.approx(2 / 3)
    assert tape.values[tape.outputs["classes"]] == 2
    assert tape.nodes[-1].lines == (line_of(macro_recall, "np.mean"),)
    assert "`name`" in tape.unseen[0]
    assert side.run(Inputs((TRUTH, TRUTH, 3)), {}) == {"recall": 1.0, "classes": 3}


def through_scipy(x):
    return special.softmax(x, axis=-1) + x


def through_a_float(x):
    return x - float(x.mean())


def through_math(x):
    return math.sqrt((x**2).mean())


def through_a_buffer(x):
    out = X.copy()
    out[:] = x
    return out * 2


def through_a_length(x):
    return x / len(x[x > 0.5])


def through_a_branch(x):
    return x * sum(1 for value in x.ravel() if value > 0.5)


@functools.wraps(through_scipy)
def decorated(x):
    return through_scipy(x)


@pytest.mark.parametrize(
    "function",
    [
        through_scipy,
        through_a_float,
        through_math,
        through_a_buffer,
        through_a_length,
        through_a_branch,
        decorated,
    ],
)
def test_data_that_leaves_the_tape_makes_the_function_opaque(function):
    side, tape = record(function, X)
    (node,) = tape.nodes
    assert (node.kind, node.lines) == ("opaque", (line_of(function, "def "),))
    np.testing.assert_array_equal(replay(side, tape, OTHER).values[0], function(OTHER))


def test_integers_that_leave_the_tape():
    _, tape = record(
        lambda a, b: sum(p == q for p, q in zip(a.tolist(), b.tolist(), strict=True)), TRUTH, GUESS
    )
    assert [node.kind for node in tape.nodes] == ["opaque"]


def test_an_opaque_twin_is_exact_unless_it_returns_float32():
    twin = replay(*record(through_scipy, X), wide=True)
    assert twin.exact
    np.testing.assert_array_equal(twin.values[0], through_scipy(X.astype(np.float64)))
    assert not replay(*record(lambda x: through_scipy(x).astype(np.float32), X), wide=True).exact


def test_arrays_and_random_state_are_left_alone():
    def noisy(x):
        x += np.random.normal(size=x.shape) + random.random()
        return x

    x, asarray = X.copy(), np.asarray
    before = pickle.dumps((np.random.get_state(), random.getstate()))
    side, tape = record(noisy, x)
    np.testing.assert_array_equal(side.run(Inputs((x,)), {})[""], tape.values[tape.outputs[""]])
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(tape.values[tape.inputs["0"]], X)
    assert pickle.dumps((np.random.get_state(), random.getstate())) == before
    assert np.asarray is asarray


def test_a_function_with_state_keeps_plain_arrays():
    class Running:
        total = 0

        def __call__(self, x):
            self.total = self.total + x
            return self.total

    running = Running()
    (node,) = record(running, X)[1].nodes
    assert (node.op, node.lines) == ("__call__", (line_of(Running, "def "),))
    assert type(running.total) is np.ndarray


def test_a_function_that_raises():
    def broken(x):
        y = x + 1
        return y.reshape(7)

    side, tape = record(broken, X)
    assert ([node.op for node in tape.nodes], tape.outputs) == (["add"], {})
    assert tape.failure.lines == (line_of(broken, "reshape"),)
    with pytest.raises(ValueError, match="reshape"):
        side.run(Inputs((X,)), {})
