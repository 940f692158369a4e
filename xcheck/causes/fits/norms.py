"""Which normalisation a side computes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, TypeAlias

import numpy as np

from xcheck.causes.evidence import Evidence, Formula, View
from xcheck.causes.fits.common import (
    CLOSE,
    ELEMENTWISE,
    NEAR,
    arranged,
    has_only,
    noise,
    places,
    recorded,
    shortest,
)
from xcheck.engine.measure import relative
from xcheck.engine.trials import Request
from xcheck.ops import Norm
from xcheck.tape.data import Array, Shape

Form: TypeAlias = Literal["inside", "outside", "floor inside", "floor outside"]
Divisor: TypeAlias = Literal["n", "n - 1", "1"]

_FORMS: tuple[Form, ...] = ("inside", "outside", "floor outside", "floor inside")
_DIVISORS: tuple[Divisor, ...] = ("n", "n - 1", "1")
_SCALES = (1.0, 2.0**-8, 2.0**-20, 2.0**-48)  # An epsilon shows where the variance is about as small.
_PART = 1024
_GREATEST_EPS = 1.0


@dataclass(frozen=True, kw_only=True)
class _Floored(Norm):
    """Epsilon is the least divisor, as in most L2 norms."""

    def _divide(self, x: Array, variance: Array) -> Array:
        y: Array = x / np.maximum(np.sqrt(variance), math.sqrt(self.eps) if self.eps_inside else self.eps)
        return y


@dataclass(frozen=True)
class Sharing:
    """Along each axis, statistics are shared by `count` elements that lie `step` apart."""

    shape: Shape
    counts: Shape
    steps: Shape

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    @property
    def axes(self) -> Shape:
        """Of the tensor that `split` returns."""
        return tuple(range(1, 3 * len(self.shape), 3))

    def split(self, x: Array) -> Array:
        spans = zip(self.shape, self.counts, self.steps, strict=True)
        return x.reshape([n for size, count, step in spans for n in (size // (count * step), count, step)])

    def rows(self, x: Array) -> Array:
        """The first few sets of elements that share statistics."""
        last = np.moveaxis(self.split(x), self.axes, range(-len(self.axes), 0))
        lead = last.shape[: -len(self.axes)]
        picked = np.unravel_index(np.arange(min(_PART // self.size + 1, math.prod(lead))), lead)
        rows: Array = last[picked].reshape(-1, self.size)
        return rows


@dataclass(frozen=True)
class Epsilon:
    value: float
    form: Form


@dataclass(frozen=True)
class Fit:
    """One side's settings. A norm with stored statistics shares none of its input's."""

    sharing: Sharing
    weight_axes: Shape
    centred: bool
    divisor: Divisor
    epsilon: Epsilon

    @property
    def stored(self) -> bool:
        return self.sharing.size == 1

    def apply(self, x: Array, axes: Shape, weights: dict[str, Array]) -> Array:
        """`weights` have the shape of `x`."""
        op = (_Floored if self.epsilon.form.startswith("floor") else Norm)(
            axes=axes,
            weight_axes=tuple(range(x.ndim)),
            eps=self.epsilon.value,
            eps_inside=self.epsilon.form.endswith("inside"),
            ddof={"n": 0, "n - 1": 1, "1": self.sharing.size - 1}[self.divisor],
            centred=self.centred,
            stored=self.stored,
            scale=True,
            bias=True,
        )
        return op.apply((x,), weights)


@dataclass(frozen=True)
class _Frame:
    """The shape in which the axes are counted: the region's output, or its input."""

    shape: Shape
    output: Shape
    index: Array | None
    is_output: bool

    def x(self, x: Array) -> Array:
        return arranged(x, self.index, self.shape) if self.is_output else x

    def y(self, y: Array) -> Array:
        if self.is_output or self.index is None:
            return y.reshape(self.shape)
        return y.take(np.argsort(self.index, axis=None)).reshape(self.shape)

    def back(self, y: Array) -> Array:
        return y if self.is_output else arranged(y, self.index, self.output)


@dataclass(frozen=True)
class Norms:
    reference: Fit
    port: Fit
    frame: _Frame
    weights: dict[str, Array]

    def formula(self, fit: Fit) -> Formula:
        return _formula(fit, self.frame, self.weights)


def fit_norms(seen: Evidence) -> Norms | None:
    """Both sides' norms, with the same weights."""
    if not has_only(seen, ELEMENTWISE | {"sum", "norm"}) or len(seen.inputs) != 1:
        return None
    start, end = seen.inputs[0], recorded(seen.reference)
    if not start.size == end.size == recorded(seen.port).size or not all(map(_may_be_norm, seen.sides)):
        return None
    if (weights := _weights(seen)) is None or not start.ndim * end.ndim or seen.real is None:
        return None
    probes = _Probes(seen)
    index = places(seen.reference, seen.reference.result)
    shifted = [{**weights, "scale": 1 + weights["scale"]}] if "scale" in weights else []
    frames = {
        shape: _Frame(shape, end.shape, index, shape == end.shape) for shape in (start.shape, end.shape)
    }
    for frame, values in product(frames.values(), [weights, *shifted]):
        theirs = _fit(seen, seen.reference, probes, frame, values, ())
        ours = theirs and _fit(seen, seen.port, probes, frame, values, theirs.weight_axes)
        # Weights along another axis go with statistics over another axis; alone they are no setting.
        if theirs and ours and (theirs.weight_axes == ours.weight_axes or theirs.sharing != ours.sharing):
            return Norms(theirs, ours, frame, values)
    return None


def reductions(view: View) -> list[int]:
    """The nodes that take statistics."""
    values = view.graph.values
    return [
        at
        for at in view.of_kind("sum", "norm", "other", "opaque")
        if (node := view.nodes[at]).kind in ("norm", "opaque")
        or "norm" in node.op.lower()
        or values[node.outputs[0]].size < max(values[tensor].size for tensor in node.inputs)
    ]


def _may_be_norm(view: View) -> bool:
    return bool(reductions(view) or view.weights("variance"))


def _weights(seen: Evidence) -> dict[str, Array] | None:
    """The reference's, which are in the right layout; a side in training mode may not read them all."""
    found = {}
    for role in ("scale", "bias", "mean", "variance"):
        uses = {use.name: use for use in seen.reference.weights(role) or seen.port.weights(role)}
        if len(uses) > 1 or any(use.value.dtype.kind == "c" for use in uses.values()):
            return None
        for use in uses.values():
            found[role] = use.value.astype(np.float64)
    return found


class _Probes:
    """Both sides on noise of several sizes, run when first asked for."""

    def __init__(self, seen: Evidence) -> None:
        self._seen, self._noise = seen, noise(seen.inputs[0].shape)
        self._found: dict[tuple[float, bool], tuple[Array, list[Array]]] = {}

    def __call__(self, view: View, scale: float, *, poked: bool = False) -> tuple[Array, Array]:
        if (scale, poked) not in self._found:
            x = self._noise * scale
            x.flat[0] += poked * 10 * math.sqrt(x.size)
            [results] = self._seen.trials.run_on([(Request(), (x,))])
            shape = recorded(self._seen.reference).shape
            outputs = [np.full(shape, np.nan) if r.output is None else r.output for r in results]
            self._found[scale, poked] = x, outputs
        x, outputs = self._found[scale, poked]
        return x, outputs[view.index]


def _sharing(changed: Array) -> Sharing | None:
    """From the outputs that follow the first input."""
    counts, steps = [], []
    for axis, size in enumerate(changed.shape):
        hit = np.flatnonzero(changed.any(tuple(other for other in range(changed.ndim) if other != axis)))
        if not len(hit):
            return None
        step = int(np.gcd.reduce(hit)) or 1
        count = int(hit[-1]) // step + 1
        if size % (count * step):
            return None
        counts.append(count)
        steps.append(step)
    return Sharing(changed.shape, tuple(counts), tuple(steps))


def _placings(shape: Shape, weights: dict[str, Array], first: Shape) -> list[Shape]:
    """The runs of axes along which the weights may lie."""
    sizes = {value.size for value in weights.values()} - {1}
    runs = [tuple(range(a, b)) for b in range(len(shape), 0, -1) for a in range(b)]
    runs = [run for run in runs if shape[run[0]] > 1 < shape[run[-1]]]
    fitting = [run for run in runs if sizes == {math.prod(shape[axis] for axis in run)}]
    return sorted(fitting, key=lambda run: run != first) if sizes else [()]


def _spread(weights: dict[str, Array], shape: Shape, axes: Shape) -> dict[str, Array]:
    along = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    given = {"scale": np.ones(()), "bias": np.zeros(()), "mean": np.zeros(()), **weights}
    return {role: np.broadcast_to(w.reshape(along if w.size > 1 else ()), shape) for role, w in given.items()}


def _formula(fit: Fit, frame: _Frame, weights: dict[str, Array]) -> Formula:
    split = {role: fit.sharing.split(w) for role, w in _spread(weights, frame.shape, fit.weight_axes).items()}
    return lambda x: frame.back(
        fit.apply(fit.sharing.split(frame.x(x)), fit.sharing.axes, split).reshape(frame.shape)
    )


def _fit(
    seen: Evidence, view: View, probe: _Probes, frame: _Frame, weights: dict[str, Array], first: Shape
) -> Fit | None:
    # A baseline knows only the real input. It must fit the port's way of sharing statistics on that.
    shown = seen.port if view.run.is_stored else view
    plain, poked = (frame.y(probe(shown, 1.0, poked=poked)[1]) for poked in (False, True))
    sharing = _sharing(np.abs(poked - plain) > 1e-6 * np.abs(plain).max())
    if sharing is None or (sharing.size == 1 and not view.weights("variance")):
        return None
    probes = [probe(view, scale) for scale in (_SCALES if sharing.size > 1 else _SCALES[:1])]
    if view.run.is_stored and seen.real:
        probes = [(seen.real.inputs[0], view.output(seen.real))]
    rows = [(sharing.rows(frame.x(x)), sharing.rows(frame.y(y))) for x, y in probes]
    for axes in _placings(frame.shape, weights, first):
        spread = {role: sharing.rows(w) for role, w in _spread(weights, frame.shape, axes).items()}
        fit = _best(Fit(sharing, axes, True, "n", Epsilon(0.0, "inside")), rows, spread, view.numbers)
        if fit and seen.matches(view, _formula(fit, frame, weights)):
            return fit
    return None


def _best(
    plain: Fit, rows: list[tuple[Array, Array]], weights: dict[str, Array], numbers: list[float]
) -> Fit | None:
    """The simplest settings among those that fit these rows about as well as any."""

    def error(fit: Fit) -> float:
        worst = 0.0
        for x, y in reversed(rows):
            if (worst := max(worst, relative(y, fit.apply(x, (1,), weights)))) > NEAR:
                break
        return worst

    def with_value(fit: Fit, value: float) -> Fit:
        return replace(fit, epsilon=replace(fit.epsilon, value=value))

    shapes = [plain] if plain.stored else [
        replace(plain, centred=centred, divisor=divisor) for centred in (True, False) for divisor in _DIVISORS
    ]  # fmt: skip
    fits = [replace(fit, epsilon=eps) for fit in shapes for eps in _epsilons(fit, rows, weights)]
    errors = [error(fit) for fit in fits]
    if not min(errors) < NEAR:
        return None
    allowed = max(2 * min(errors), CLOSE)
    best = next(fit for fit, found in zip(fits, errors, strict=True) if found <= allowed)
    stated = (float(str(np.float32(n))) for n in numbers if 0 < n <= _GREATEST_EPS)
    value = next((n for n in stated if error(with_value(best, n)) <= allowed), None)
    return with_value(
        best, value or shortest(best.epsilon.value, lambda v: error(with_value(best, v)) <= allowed)
    )


def _epsilons(fit: Fit, rows: list[tuple[Array, Array]], weights: dict[str, Array]) -> Iterator[Epsilon]:
    """What each form would need, by how much each probe's rows shrink against those without an epsilon."""
    yield fit.epsilon
    zero = np.zeros_like(weights["bias"])
    found = []
    for x, y in rows:
        bare = fit.apply(x, (1,), {**weights, "bias": zero})
        centred = x - (weights["mean"] if fit.stored else x.mean(1, keepdims=True) * fit.centred)
        root = np.linalg.norm(centred * weights["scale"], axis=1) / np.linalg.norm(bare, axis=1)
        divisor = root * (bare * bare).sum(1) / (bare * (y - weights["bias"])).sum(1)
        found.append(np.array([divisor**2 - root**2, divisor - root, divisor, divisor**2]))
    for at, form in enumerate(_FORMS):
        usable = (estimates[at][np.isfinite(estimates[at])] for estimates in found)
        values = (float(np.median(estimates)) for estimates in usable if estimates.size)
        yield from (Epsilon(value, form) for value in values if 0 < value <= _GREATEST_EPS * (1 + NEAR))
