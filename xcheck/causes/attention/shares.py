"""Fitting `kept * softmax(scores + bias)` to both sides, and telling which part of it differs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from xcheck.causes.attention.sites import Fused, Site, sites, slope
from xcheck.causes.evidence import Evidence
from xcheck.causes.surgery import CLOSE, Twin, Twins, Unfit, activations, error_after, is_close, twins_on
from xcheck.engine.layout import Layout, layouts
from xcheck.ops.special import softmax
from xcheck.tape.data import Array

_HIDDEN = -5e3  # The mildest fill value in use is -1e4.
_TINY = 1e-30
_MOST_LAYOUTS = 24


@dataclass(frozen=True)
class Shares:
    """What one side's softmax does on one sample. The arrays have one shape."""

    scores: Array
    """The part of the logits that depends on the activations; zero where a mask replaces them."""
    bias: Array
    """The logits when the scores are zero: masks and position biases."""
    kept: Array
    """False where the result is set to zero afterwards."""
    axes: tuple[int, ...]
    put: Callable[[Array], dict[int, Array]]
    """The feeds that make the side go on with other shares."""
    scale: float = 1.0
    """Applied inside a fused op."""
    log: bool = False
    has_nan: bool = False
    """Where all the logits are minus infinity. `values` has zeros there."""

    @cached_property
    def hidden(self) -> Array:
        found: Array = (self.bias < _HIDDEN) | ~self.kept
        return found

    @cached_property
    def soft(self) -> Array:
        return np.where(self.hidden, 0, self.bias)

    @cached_property
    def gap(self) -> float | None:
        """If what is added to the visible scores has just two levels, it is a mask: their distance."""
        return _gap(self.bias[~self.hidden])

    @property
    def positional(self) -> Array:
        return self.soft if self.gap is None else np.zeros_like(self.bias)

    def masked(self, scores: Array) -> Array:
        found: Array = np.where(self.scores == 0, 0, scores) + self.bias - self.positional
        return found

    def values(self) -> Array:
        return self.kept * _normalised(self.scores + self.bias, self.axes)


@dataclass(frozen=True)
class Difference:
    """Both sides' shares in the port's layout, and the parts that differ by enough to matter."""

    sites: tuple[Site, Site]
    reference: Shares
    port: Shares
    factor: float
    """The reference's scores over the port's."""
    parts: frozenset[str]
    """Of `scale`, `mask`, `bias` and `axis`."""
    fixed_error: float = 0.0


def difference(seen: Evidence, prepare: Callable[[Twins], Twins] = lambda twins: twins) -> Difference | None:
    """What sets the two softmaxes apart, if the region agrees once the port has the reference's shares."""
    theirs, ours = (sites(view) for view in seen.sides)
    if len(theirs) != 1 or len(ours) != 1 or seen.real is None:
        return None
    both = theirs[0], ours[0]
    found: list[Difference] = []

    def repair(layout: Layout, twins: Twins, read: list[Shares] | None = None) -> Twins:
        twins = prepare(twins)
        reference, port = read or map(_read, twins, both)
        found.append(_compare(both, _moved(reference, layout), port))
        return twins[0], twins[1].fed(port.put(found[-1].reference.values()))

    with suppress(Unfit):
        first = list(map(_read, prepare(twins_on(seen, seen.real.inputs)), both))
        for layout in layouts(first[0].scores.shape, first[1].scores.shape)[:_MOST_LAYOUTS]:
            found.clear()
            error = error_after(seen, lambda twins: repair(layout, twins, None if found else first))  # noqa: B023
            if error is not None and (differing := [one for one in found if one.parts]):
                return replace(differing[0], fixed_error=error)
    return None


def _compare(both: tuple[Site, Site], theirs: Shares, ours: Shares) -> Difference:
    """Raises `Unfit` unless the sides start from the same scores, up to a factor."""
    for one, other in ((theirs, ours), (ours, theirs)):
        dead = one.scores == 0
        is_stray = (dead & ~one.hidden & (other.scores != 0) & ~other.hidden).any()
        if theirs.log != ours.log or (is_stray and not np.array_equal(dead, ~other.hidden)):
            raise Unfit
    visible = ~theirs.hidden & ~ours.hidden
    common = visible & (theirs.scores != 0) & (ours.scores != 0)
    factor = slope(ours.scores[common], theirs.scores[common])
    if factor <= 0 or not is_close(theirs.scores[common], factor * ours.scores[common], within=10 * CLOSE):
        raise Unfit
    scores = np.where(theirs.scores != 0, theirs.scores, factor * ours.scores)

    def differ(first: Array, second: Array) -> bool:
        return not is_close(*(_normalised(z, theirs.axes) for z in (first, second)), within=CLOSE / 2)

    shared = np.where(visible, scores, -np.inf)
    masked = [side.kept * _normalised(side.masked(scores), theirs.axes) for side in (theirs, ours)]
    # Beside a position bias, a mild mask shows only in the difference of the two biases.
    extra = np.where(visible, ours.soft - theirs.soft, -np.inf)
    is_mask = _gap((extra - extra.max(theirs.axes, keepdims=True))[visible]) is not None
    is_biased = differ(shared + theirs.positional, shared + ours.positional)
    tests = {
        "scale": abs(factor - 1) > CLOSE and differ(shared, shared / factor),
        "mask": not is_close(*masked, within=CLOSE / 2)
        or (is_biased and is_mask)
        or theirs.has_nan != ours.has_nan,
        "bias": is_biased and not is_mask,
        "axis": not is_close(*(_normalised(scores, side.axes) for side in (theirs, ours))),
    }
    return Difference(both, theirs, ours, factor, frozenset(part for part, holds in tests.items() if holds))


def _gap(values: Array) -> float | None:
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    is_level = np.minimum(values - low, high - values) < CLOSE * max(high - low, 1)
    return float(high - low) if is_level.all() else None


def _moved(shares: Shares, layout: Layout) -> Shares:
    if layout.is_same:
        return shares
    # Which axes the softmax runs along in the other layout shows in what it does to any logits.
    logits = np.random.default_rng(0).standard_normal(layout.reference)
    wanted, moved = layout.to_port(softmax(logits, shares.axes)), layout.to_port(logits)
    axes = next((axes for axes in _choices(moved) if is_close(wanted, softmax(moved, axes))), None)
    if axes is None:
        raise Unfit
    scores, bias, kept = map(layout.to_port, (shares.scores, shares.bias, shares.kept))
    return replace(shares, scores=scores, bias=bias, kept=kept, axes=axes)


def _choices(logits: Array) -> Iterator[tuple[int, ...]]:
    """Each axis, the last first; then each run of neighbours."""
    rank = logits.ndim
    for length in range(1, rank + 1):
        yield from (tuple(range(start, start + length)) for start in range(rank - length, -1, -1))


def _normalised(logits: Array, axes: tuple[int, ...]) -> Array:
    """Zeros where all the logits are minus infinity."""
    return np.nan_to_num(softmax(logits, axes))


def _read(twin: Twin, site: Site) -> Shares:
    return _read_fused(twin, site) if site.logits is None else _read_written(twin, site, site.logits)


def _read_fused(twin: Twin, site: Site) -> Shares:
    fused = Fused(twin.view.nodes[site.node])
    query, output = fused.node.inputs[0], fused.node.outputs[0]
    q, k, v = fused.operands(twin)
    blank = twin.fed({query: np.zeros(twin.view.graph.values[query].shape)})
    read = fused.shares(twin)
    actual, plain = np.nan_to_num(read), np.nan_to_num(fused.shares(blank))
    bias = np.log(np.where(plain > 0, plain / plain.max(-1, keepdims=True), 0))
    # A huge fill value swallows the scores of a row that is all masked.
    is_swallowed = (actual == plain).all(-1, keepdims=True) & (plain > 0).all(-1, keepdims=True)
    products = np.where(is_swallowed, 0, q @ k.swapaxes(-1, -2))
    usable = (actual > _TINY) & (plain > _TINY)
    x, y = (np.where(usable, z, 0) for z in (products, np.log(actual / plain)))
    counts = np.maximum(usable.sum(-1, keepdims=True), 1)
    scale = slope(*(usable * (z - z.sum(-1, keepdims=True) / counts) for z in (x, y)))
    rank = twin.view.graph.values[output].ndim
    shares = Shares(
        scale * products,
        np.where(is_swallowed, 2 * _HIDDEN, bias),
        np.ones(bias.shape, bool),
        (bias.ndim - 1,),
        lambda shares: {output: fused.merged(shares @ v, rank)},
        scale,
        has_nan=bool(np.isnan(read).any()),
    )
    if not is_close(actual, shares.values()):
        raise Unfit
    return shares


def _read_written(twin: Twin, site: Site, tensor: int) -> Shares:
    view, graph = twin.view, twin.view.graph
    shape = graph.values[tensor].shape
    ends = [t for t in graph.made_by(site.tail) if graph.values[t].shape == shape]
    inside = [at for at in (*site.steps, site.product) if at is not None and at in view.nodes]
    # A product may add the mask itself, so it is one of its operands that is set to zero.
    start = activations(graph, inside[-1])[0] if inside else tensor
    logits, *results = twin.read(tensor, *ends)
    bias, *blanks = twin.fed({start: np.zeros(graph.values[start].shape)}).read(tensor, *ends)
    scores = np.where(logits == bias, 0, logits - bias)
    for end, read, blank in reversed(list(zip(ends, results, blanks, strict=True))):
        log, is_nan = bool((read < 0).any()), np.isnan(read)
        result, blank = (np.nan_to_num(np.exp(y) if log else y) for y in (read, blank))
        for axes in _choices(logits) if result.max() <= 1 else ():
            plain = Shares(
                scores,
                bias,
                np.ones(shape, bool),
                axes,
                partial(_put, end, log),
                log=log,
                has_nan=bool(is_nan.any()),
            )
            # A mask, unlike an overflow or a threshold, does not depend on the scores.
            if (shares := _matched(plain, result)) and is_close(
                blank, replace(shares, scores=np.zeros(shape)).values()
            ):
                return shares
    raise Unfit


def _put(end: int, log: bool, shares: Array) -> dict[int, Array]:
    return {end: np.log(shares) if log else shares}


def _matched(plain: Shares, result: Array) -> Shares | None:
    """A mask may also be multiplied in afterwards, with or without normalising again."""
    values = plain.values()
    kept = (result != 0) | (values < _TINY)
    if not kept.any():
        return None
    if is_close(result, kept * values):
        return replace(plain, kept=kept)
    renormalised = replace(plain, bias=np.where(kept, plain.bias, -np.inf))
    return renormalised if not kept.all() and is_close(result, renormalised.values()) else None
