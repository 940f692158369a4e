import numpy as np
import pytest
import tensorflow as tf

from xcheck.tape.data import is_float
from xcheck.tape.protocol import Inputs, Replay
from xcheck_tensorflow import runtime
from xcheck_tensorflow.structure import Structure


def _replay(side, tape, **settings):
    everything = tuple(range(len(tape.nodes)))
    settings = {"feeds": {}, "outputs": tuple(tape.outputs.values())} | settings
    (result,) = side.replay([Replay(everything, **settings)])
    assert result.error is None
    return result


def _close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual * 1.0 - expected) <= tolerance * (np.linalg.norm(expected * 1.0) + 1e-2)


def _joined(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def _check(model, *args, exact=True, native=None, **kwargs):
    """Record a model, and hold its replays to what TensorFlow itself computes."""
    side, inputs = runtime.side(model), Inputs(args, kwargs)
    tape = side.record(inputs, {})
    assert tape.failure is None
    assert (tape.escapes, tape.unseen) == ((), ())
    assert list(tape.weights) == list(side.weights())
    recorded = [tape.values[tensor] for tensor in tape.outputs.values()]
    untouched = side.run(inputs, {})
    assert list(untouched) == list(tape.outputs)
    for value, expected in zip(recorded, untouched.values(), strict=True):
        _close(value, expected, 1e-5)

    rng = np.random.default_rng(0)
    floats = [tensor for tensor in tape.inputs.values() if is_float(tape.values[tensor])]
    wrt = (*floats, *tape.weights.values())
    cotangents = tuple(rng.standard_normal(value.shape, np.float32) for value in recorded)
    plain = _replay(side, tape, wrt=wrt, cotangents=cotangents)
    wide = _replay(side, tape, wrt=wrt, cotangents=cotangents, wide=True)
    for value, expected in zip(plain.values, recorded, strict=True):
        _close(value, expected, 1e-6)
    assert {value.dtype.name for value in wide.values + wide.gradients} == {"float64"}
    _close(_joined(wide.values), _joined(plain.values), 1e-5)
    _close(_joined(wide.gradients), _joined(plain.gradients), 1e-4)

    assert wide.exact == exact
    if exact:
        steps = {t: tape.values[t] * 2.0**-26 * rng.uniform(-1, 1, tape.values[t].shape) for t in wrt}
        up, down = (
            _replay(side, tape, wide=True, feeds={t: tape.values[t] + sign * h for t, h in steps.items()})
            for sign in (1, -1)
        )
        for above, below, middle in zip(up.values, down.values, wide.values, strict=True):
            assert not np.array_equal(above, below)
            _close((above + below) / 2, middle, 1e-11)

    if native is not False:
        variables = [held.variable for held in Structure(model).variables.values()]
        tensors = [tf.constant(argument) for argument in args]
        sources = [tensor for tensor in tensors if tensor.dtype.is_floating] + variables
        with tf.GradientTape() as gradient_tape:
            gradient_tape.watch(sources)
            results = tf.nest.flatten((native or model)(*tensors, **kwargs))
        found = gradient_tape.gradient(results, sources, list(map(tf.constant, cotangents)), "zero")
        for value, expected in zip(results, recorded, strict=True):
            _close(value.numpy(), expected, 1e-5)
        _close(_joined(plain.gradients), _joined(map(tf.convert_to_tensor, found)), 1e-5)
    return tape


@pytest.fixture
def check():
    return _check


@pytest.fixture
def replay():
    return _replay


@pytest.fixture
def normal():
    rng = np.random.default_rng(1)
    return lambda *shape: rng.standard_normal(shape, np.float32)
