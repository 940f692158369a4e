"""Which function of each element a side computes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from xcheck.causes.evidence import Evidence, Formula, Sample, View
from xcheck.causes.fits.common import (
    CLOSE,
    ELEMENTWISE,
    arranged,
    has_only,
    noise,
    number,
    places,
    recorded,
    shortest,
)
from xcheck.engine.segments import is_affine
from xcheck.ops import Activation
from xcheck.ops.activations import Function
from xcheck.tape.data import Array

Operands: TypeAlias = Callable[..., tuple[Array, Array | float]]
"""Takes the region's inputs, and returns the function's argument and what multiplies its result."""

_POINTS = 512
_TOLERANCE = 2e-6  # A side without a float64 twin is this far from any formula.
_STEPS = 30


@dataclass(frozen=True)
class Curve:
    name: str
    apply: Callable[[Array], Array]
    setting: str = ""
    op: Activation | None = None

    def __str__(self) -> str:
        return f"{self.name} with {self.setting}" if self.setting else self.name


@dataclass(frozen=True)
class Curves:
    reference: Curve
    port: Curve
    fixed_error: float


def _stock(function: Function, setting: str = "", **settings: Any) -> Curve:
    op = Activation(function=function, **settings)
    name = "silu" if function == "swish" else function
    return Curve(name, lambda x: op.apply((x,), {}), setting, op)


def _tuned(function: Function, parameter: str, value: float) -> Curve:
    if parameter == "ramp" and math.isclose(value, 1 / 6, rel_tol=_TOLERANCE):
        return _stock(function, "slope 1/6")
    word = "slope" if parameter == "ramp" else parameter
    return _stock(function, f"{word} {number(value)}", **{parameter: value})


def _celu(alpha: float) -> Curve:
    return Curve("celu", lambda x: alpha * _stock("elu").apply(x / alpha), f"alpha {number(alpha)}")


def _clip(bound: float) -> Curve:
    words = f"bounds -{number(bound)} and {number(bound)}"
    return Curve("hard_tanh", lambda x: bound * _stock("hard_tanh").apply(x / bound), words)


IDENTITY = Curve("no activation", lambda x: x)
_FIXED = (
    IDENTITY,
    _stock("relu"),
    _stock("swish"),
    _stock("gelu", "the exact form", form="erf"),
    _stock("gelu", "the tanh approximation", form="tanh"),
    _stock("gelu", "the sigmoid approximation", form="sigmoid"),
    _stock("sigmoid"),
    _stock("tanh"),
    _stock("selu"),
    _stock("mish"),
    _stock("hard_tanh"),
    Curve("softsign", lambda x: x / (1 + np.abs(x))),
    Curve("squared relu", lambda x: _stock("relu").apply(x) ** 2),
    Curve("log_sigmoid", lambda x: -_stock("softplus").apply(-x)),
)
_FAMILIES: tuple[tuple[Callable[[float], Curve], float], ...] = (
    (partial(_tuned, "leaky_relu", "slope"), 0.1),
    (partial(_tuned, "relu", "cap"), 1.0),
    (partial(_tuned, "elu", "alpha"), 1.0),
    (partial(_tuned, "swish", "beta"), 1.0),
    (partial(_tuned, "softplus", "beta"), 1.0),
    (partial(_tuned, "hard_sigmoid", "ramp"), 0.18),
    (partial(_tuned, "hard_swish", "ramp"), 0.18),
    (_celu, 1.0),
    (_clip, 1.0),
)


def fit_curves(seen: Evidence) -> Curves | None:
    """Both sides' activations, if they differ and the region does nothing else."""
    if not has_only(seen, ELEMENTWISE) or all(is_affine(view.graph, view.positions) for view in seen.sides):
        return None
    ways = list(_ways(seen))
    # Real inputs may never reach a cap, or zero.
    sweep = seen.ask(*(_sweep(x, at) for at, x in enumerate(seen.inputs))) if ways else None
    if sweep is None or seen.real is None or seen.port.output(sweep).shape != recorded(seen.reference).shape:
        return None
    for operands in ways:
        theirs = _fit(seen, seen.reference, operands, [sweep, seen.real])
        ours = theirs and _fit(seen, seen.port, operands, [sweep, seen.real])
        if theirs and ours and not seen.matches(seen.port, _formula(theirs, operands)):
            if {theirs.name, ours.name} == {"relu", IDENTITY.name} and seen.inputs[0].min() >= 0:
                return None  # The cap of a ReLU that lies before the region; a wider one holds both.
            return Curves(theirs, ours, seen.error_with(_formula(theirs, operands)))
    return None


def _ways(seen: Evidence) -> Iterator[Operands]:
    """An activation alone, or as the gate of a second input or of the other half of its own."""
    shape, inputs = recorded(seen.reference).shape, seen.inputs
    if len(inputs) == 1 and inputs[0].size == math.prod(shape):
        index = places(seen.reference, seen.reference.result)
        yield lambda x: (arranged(x, index, shape), 1.0)
    elif len(inputs) == 2 and all(x.ndim == len(shape) for x in inputs):
        if all(size in (1, whole) for x in inputs for size, whole in zip(x.shape, shape, strict=True)):
            yield lambda first, second: (np.broadcast_to(first, shape), second)
            yield lambda first, second: (np.broadcast_to(second, shape), first)
    elif len(inputs) == 1:
        for axis in range(len(shape)):
            if inputs[0].shape == (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]):
                yield from (partial(_halves, axis, gate) for gate in (0, 1))


def _halves(axis: int, gate: int, x: Array) -> tuple[Array, Array]:
    halves = np.split(x, 2, axis)
    return halves[gate], halves[1 - gate]


def _sweep(x: Array, at: int) -> Array:
    values: Array = np.sinh(1.8 * np.roll(noise(x.shape), at).clip(-3, 3))
    return values


def _formula(curve: Curve, operands: Operands) -> Formula:
    def formula(*inputs: Array) -> Array:
        x, factor = operands(*inputs)
        return curve.apply(x) * factor

    return formula


def _fit(seen: Evidence, view: View, operands: Operands, samples: list[Sample]) -> Curve | None:
    parts = [np.broadcast_arrays(*operands(*sample.inputs), view.output(sample)) for sample in samples]
    x, factor, y = (np.concatenate([part[at].flat[:_POINTS] for part in parts]) for at in range(3))
    scale = np.maximum(np.abs(y), np.abs(factor)) + 1e-30

    def errors(curve: Curve) -> Array:
        residual: Array = np.nan_to_num((curve.apply(x) * factor - y) / scale, nan=0.0)
        return residual

    def error(curve: Curve) -> float:
        return float(np.sqrt(np.mean(errors(curve) ** 2)))

    def candidates() -> Iterator[Curve]:
        yield from _FIXED
        for family, start in _FAMILIES:
            if error(family(value := _solve(family, start, errors))) < _TOLERANCE:
                yield _rounded(family, value, error)
        # A cap that only the large inputs reach.
        if seen.samples:
            yield _tuned("relu", "cap", float(np.float32(view.output(seen.samples[-1]).max())))

    close = (curve for curve in candidates() if error(curve) < _TOLERANCE)
    return next((curve for curve in close if seen.matches(view, _formula(curve, operands))), None)


def _rounded(family: Callable[[float], Curve], value: float, error: Callable[[Curve], float]) -> Curve:
    allowed = max(2 * error(family(value)), CLOSE / 4)
    return family(shortest(value, lambda v: error(family(v)) <= allowed))


def _solve(family: Callable[[float], Curve], value: float, errors: Callable[[Curve], Array]) -> float:
    """Gauss-Newton for one positive parameter."""
    for _ in range(_STEPS):
        here, step = errors(family(value)), 1e-6 * value
        slope = (errors(family(value + step)) - here) / step
        change = -float(slope @ here / (slope @ slope))
        if not 1e-12 * value < abs(change) < math.inf:
            break
        value = max(value + change, value / 16)
    return value


def as_silu(curve: Curve) -> Curve:
    """GELU's sigmoid approximation is also a silu with another beta."""
    is_quick = curve.op is not None and curve.op.form == "sigmoid"
    return replace(curve, name="silu", setting="beta 1.702") if is_quick else curve
