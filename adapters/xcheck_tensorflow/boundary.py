"""Where a step asks for gradients: recording its own, and passing on others in their place."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from xcheck.errors import XcheckError
from xcheck.tape.data import Array
from xcheck.tape.training import FixedDraws
from xcheck_tensorflow.guard import read, write
from xcheck_tensorflow.internals import without_gradients
from xcheck_tensorflow.kernels import NARROW
from xcheck_tensorflow.step_internals import Request, on_gradients, on_uniform_draws
from xcheck_tensorflow.steps import value_of
from xcheck_tensorflow.structure import Held

_NEAR = 0.05
"""A substitute this close to the side's own gradient is taken as the same batch's."""
_FREE = -1.0
"""In place of a fixed draw."""


def namer(variables: Mapping[str, Held]) -> Callable[[Any], str | None]:
    """Gives the name of a gradient's source, if that is one of these variables."""
    names = {id(held.variable.handle): name for name, held in variables.items()}
    return lambda source: names.get(id(getattr(source, "handle", None)))


class Boundary:
    """All of a turn passes through variables, so that one trace serves every turn, also under XLA."""

    def __init__(self, variables: Mapping[str, Held]) -> None:
        self._name_of = namer(variables)
        self._positions = {name: at for at, name in enumerate(variables)}
        self._zeros = {
            name: tf.zeros(each.shape, tf.float32 if each.dtype in NARROW else each.dtype)
            for name, held in variables.items()
            for each in [held.variable]
        }
        self._own = {name: _variable(zeros) for name, zeros in self._zeros.items()}
        self._given = {name: _variable(zeros) for name, zeros in self._zeros.items()}
        self._replaces = _variable(tf.zeros(len(variables), tf.bool))
        self._counts = _variable(tf.zeros(len(variables) + 1))
        """The crossings that gave each weight a gradient; then all crossings."""
        self._uniform = _variable(_FREE)
        """What every uniform draw gives."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with on_gradients(self._cross), on_uniform_draws(self._draw):
            yield

    def open(self, gradients: Mapping[str, Array], draws: FixedDraws | None) -> None:
        write(self._uniform.handle, np.array(draws.uniform if draws else _FREE))
        for name, zeros in self._zeros.items():
            write(self._own[name].handle, zeros)
        for name, gradient in gradients.items():
            if name not in self._given or gradient.shape != self._given[name].shape:
                raise XcheckError(f"the TensorFlow model has no weight {name!r} of shape {gradient.shape}")
            write(self._given[name].handle, gradient)
        write(self._replaces.handle, np.array([name in gradients for name in self._positions], bool))
        write(self._counts.handle, np.zeros(len(self._positions) + 1))

    def crossings(self) -> int:
        return int(value_of(read(self._counts.handle))[-1])

    def gradients(self) -> dict[str, Array]:
        counts = value_of(read(self._counts.handle))
        return {
            name: np.array(value_of(read(self._own[name].handle)))
            for name, at in self._positions.items()
            if counts[at]
        }

    def _draw(self, drawn: Any) -> Any:
        uniform = tf.raw_ops.ReadVariableOp(resource=self._uniform.handle, dtype=tf.float32)
        return tf.raw_ops.SelectV2(condition=uniform < 0, t=drawn, e=tf.cast(uniform, drawn.dtype))

    def _cross(self, request: Request) -> list[Any]:
        gradients = request.compute(request.sources)
        names = list(map(self._name_of, request.sources))
        if not any(names):
            return gradients
        counts = np.zeros(len(self._positions) + 1, np.float32)
        counts[-1] = 1
        with without_gradients():
            replaces = tf.unstack(self._replaces)
        passed = {}
        for name, gradient in zip(names, gradients, strict=True):
            if name and gradient is not None and name not in passed:
                counts[self._positions[name]] = 1
                passed[name] = self._exchange(name, gradient, replaces[self._positions[name]])
        self._counts.assign_add(counts, read_value=False)
        return [passed.get(name or "", gradient) for name, gradient in zip(names, gradients, strict=True)]

    def _exchange(self, name: str, gradient: Any, replaces: Any) -> Any:
        own = tf.cast(tf.convert_to_tensor(gradient), self._zeros[name].dtype)
        self._own[name].assign_add(own, read_value=False)
        given = tf.raw_ops.ReadVariableOp(resource=self._given[name].handle, dtype=own.dtype)
        tf.raw_ops.AssignVariableOp(resource=self._given[name].handle, value=self._zeros[name])
        if isinstance(gradient, tf.IndexedSlices):
            return _sparse(gradient, own, given, replaces)
        return tf.cast(tf.raw_ops.SelectV2(condition=replaces, t=given, e=own), gradient.dtype)


def _variable(value: Any) -> Any:
    return tf.Variable(value, trainable=False)


def _sparse(gradient: Any, own: Any, given: Any, replaces: Any) -> Any:
    """Slices that sum to `given` and keep the repeated ids, since optimizers act before they sum those."""
    ids, values = gradient.indices, tf.cast(gradient.values, own.dtype)
    rows, rest = given.shape[0], list(range(1, given.shape.rank))
    repeats = tf.math.unsorted_segment_sum(tf.ones_like(ids, own.dtype), ids, rows)
    shares = tf.reshape(tf.gather(repeats, ids), [-1, *[1] * len(rest)])
    # Equal shares would part two sides that agree; its own would drown a probe's tiny values.
    near = tf.norm(given - own) < _NEAR * tf.norm(given)
    shared = tf.where(near, values + tf.gather(given - own, ids) / shares, tf.gather(given, ids) / shares)
    missed = replaces & (repeats == 0) & tf.reduce_any(given != 0, rest)
    others = tf.cast(tf.where(missed)[:, 0], ids.dtype)
    values = tf.concat([tf.where(replaces, shared, values), tf.gather(given, others)], 0)
    return tf.IndexedSlices(
        tf.cast(values, gradient.dtype), tf.concat([ids, others], 0), gradient.dense_shape
    )
