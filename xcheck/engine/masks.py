"""Giving the port the reference's dropout masks, so that two random models can be compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from xcheck.causes.training import DROPOUT_RATE, DROPOUT_SHARING, REPEATED_DRAW, rate_fix
from xcheck.engine.graph import Graph
from xcheck.engine.layout import Layout, layouts
from xcheck.engine.links import MATCH
from xcheck.engine.measure import distance, norm
from xcheck.engine.pair import Pair
from xcheck.engine.places import place_of
from xcheck.engine.runs import Run
from xcheck.report.data import Finding
from xcheck.tape.data import Array, Node, Tape
from xcheck.tape.protocol import Replay
from xcheck.tape.training import FixedDraws

_NUDGE = 1e-4
_BY_CHANCE = 12
"""A mask with fewer zeros, or fewer ones, may come twice by chance."""
_MARGIN = 1 / 64


@dataclass(frozen=True, eq=False)
class _Draw:
    drawn: int
    """The random numbers. A Bernoulli draw is its own mask."""
    mask: int
    node: int
    """Where the mask meets an activation."""
    end: int
    keeps: bool
    """What the mask holds for an element that is kept."""
    owners: Array
    """For each element of `end`, the element of the mask that decides on it."""
    rate: float | None


@dataclass(frozen=True)
class Masked:
    pair: Pair
    faults: Mapping[int, Finding]
    """By the port's node that drops otherwise than the reference's."""


class Recorded:
    """A side that has no untouched call to match its tape, so that the tape speaks for it."""

    def __init__(self, side: Any, tape: Tape) -> None:
        self._side, self._tape = side, tape

    def run(self, *_: object) -> dict[str, Array]:
        return {name: self._tape.values[tensor] for name, tensor in self._tape.outputs.items()}

    def backward(self, *_: object) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._side, name)


def with_same_masks(pair: Pair) -> Masked:
    """Masks that find no partner, and all other draws, stay random."""
    runs = pair.reference, pair.port
    if not all(run.graph.random_nodes() for run in runs):
        return Masked(pair, {})
    theirs, ours = (_draws(run) for run in runs)
    values: tuple[dict[int, Array], dict[int, Array]] = {}, {}
    faults = {}
    seen: tuple[set[bytes], set[bytes]] = set(), set()
    for first, second, layout in _paired(pair, theirs, ours):
        own = [run.graph.values[draw.mask] for run, draw in zip(runs, (first, second), strict=True)]
        repeats = [_is_repeat(mask, known) for mask, known in zip(own, seen, strict=True)]
        if sum(repeats) == 1:
            run, draw = (runs[1], second) if repeats[1] else (runs[0], first)
            faults[second.node] = repeated_finding(run, run.graph.nodes[draw.node], "for an earlier mask")
        if own[0].size != own[1].size:
            words = f"draws {own[1].size} numbers for this mask, and the reference {own[0].size}"
            fix = "share the mask along the same axes as the reference does"
            fix += "; Flax's attention has `broadcast_dropout`" * (pair.port.about.framework == "jax")
            faults[second.node] = _finding(pair, first, second, DROPOUT_SHARING, words, fix)
        elif first.rate and second.rate and abs(first.rate - second.rate) > 1e-6:
            words = f"drops at the rate {second.rate:.6g}, and the reference at {first.rate:.6g}"
            fix = rate_fix(f"{first.rate:.6g}")
            faults[second.node] = _finding(pair, first, second, DROPOUT_RATE, words, fix)
        if own[1].size >= own[0].size:
            own[1] = _moved(first, own[0], layout.to_port(first.owners), second, own[1])
        else:
            own[0] = _moved(second, own[1], layout.to_reference(second.owners), first, own[0])
        values[0][first.mask], values[1][second.mask] = own
    if not values[0]:
        return Masked(pair, {})
    return Masked(Pair(_imposed(runs[0], values[0]), _imposed(runs[1], values[1]), pair.map), faults)


def with_nothing_dropped(run: Run) -> Run:
    masks = {draw.mask: np.full_like(run.graph.values[draw.mask], draw.keeps) for draw in _draws(run)}
    return _imposed(run, masks) if masks else run


def fixed_draws(run: Run) -> FixedDraws | None:
    """Draws with which nothing is dropped; None if there are none, or if some draw is not a mask.

    The mask `u < 0.9` keeps everything if u is below 0.9, and `u >= 0.2` if it is above 0.2: both at 0.55.
    """
    graph, draws = run.graph, _draws(run)
    if len(draws) < sum(node.kind == "random" for node in graph.random_nodes()):
        return None
    levels = []
    for is_bernoulli in (False, True):
        low, high = 0.0, 1.0
        for draw in (draw for draw in draws if (draw.drawn == draw.mask) == is_bernoulli):
            numbers = graph.values[draw.drawn]
            if draw.rate is None or not 0 <= numbers.min() <= numbers.max() <= 1:
                return None
            if draw.keeps == (is_bernoulli or _is_one_when_low(run, draw)):
                high = min(high, 1 - draw.rate)
            else:
                low = max(low, draw.rate)
        if low >= high:
            return None
        # As far out as it can be, since a rate may grow in later steps.
        levels.append(
            high * _MARGIN if not low else 1 - (1 - low) * _MARGIN if high == 1 else (low + high) / 2
        )
    return FixedDraws(*levels)


def _is_one_when_low(run: Run, draw: _Draw) -> bool:
    nodes, low = run.graph.cone([draw.mask], {draw.drawn}).nodes, np.zeros_like(run.graph.values[draw.drawn])
    return all(mask.all() for mask in run.replay(Replay(nodes, {draw.drawn: low}, (draw.mask,))).values)


def drops_twice(run: Run) -> bool:
    """Whether two masks fall on the same values, as in R-Drop. With nothing dropped, the two are one."""
    values = [value.tobytes() for value in _undropped(run, _draws(run)).values()]
    return len(set(values)) < len(values)


def has_unique_masks(graph: Graph) -> bool:
    """Whether its masks could not come again by chance."""
    masks = (_mask_of(graph, at) for at in graph.live if graph.nodes[at].kind == "random")
    return any(mask is not None and _is_unique(graph.values[mask]) for mask in masks)


def _is_unique(mask: Array) -> bool:
    return _BY_CHANCE <= int(np.count_nonzero(mask)) <= mask.size - _BY_CHANCE


def _is_repeat(mask: Array, seen: set[bytes]) -> bool:
    key, count = mask.tobytes(), len(seen)
    seen.add(key)
    return len(seen) == count and _is_unique(mask)


def repeated_finding(run: Run, node: Node, when: str, step: int | None = None) -> Finding:
    place = place_of(run.graph, (), -1, run.graph.nodes.index(node))
    return Finding(
        side=run.name,
        phase="forward",
        step=step,
        tensor=place.tensor,
        lines=place.lines,
        cause=REPEATED_DRAW,
        confirmed=True,
        summary=f"draws the same random numbers here as {when}, and the other side does not",
        fix="split the key, or fold in the step, for each draw",
    )


def _moved(source: _Draw, mask: Array, owners: Array, target: _Draw, like: Array) -> Array:
    kept = np.empty(like.shape, bool)
    kept.reshape(-1)[target.owners] = (mask.reshape(-1) == source.keeps)[owners]
    return np.asarray(kept == target.keeps, like.dtype)


def _imposed(run: Run, masks: Mapping[int, Array]) -> Run:
    return with_constants(run, masks, tuple(masks))


def with_constants(run: Run, values: Mapping[int, Array], masks: tuple[int, ...] = ()) -> Run:
    """These tensors become constants, and all that follows from them is computed again."""
    fresh = run.side.impose(values)
    nodes = [
        replace(old, kind="mul") if old.kind == "dropout" and old.inputs[-1] in values else old
        for old in run.graph.nodes
    ]
    nodes = [old if new.outputs else new for old, new in zip(nodes, fresh.nodes, strict=True)]
    tape = replace(run.graph.tape, nodes=tuple(nodes), values=fresh.values, imposed=masks)
    side: Any = Recorded(run.side, tape)
    return replace(run, side=side, graph=Graph(tape), memo=None, _outputs={})


def _draws(run: Run) -> list[_Draw]:
    graph = run.graph
    sources = [at for at in graph.live if graph.nodes[at].kind == "random"]
    found = (_draw(run, at, mask) for at in sources if (mask := _mask_of(graph, at)) is not None)
    return [draw for draw in found if draw]


def _mask_of(graph: Graph, source: int) -> int | None:
    """The first tensor of zeros and ones that is made of a draw alone."""
    first = graph.nodes[source].outputs[0]
    for tensor in (first, *graph.successors(first)):
        value = graph.values[tensor]
        if tensor in graph.data or tensor in graph.weighted:
            break
        if len(graph.nodes[graph.producer[tensor]].outputs) == 1 and np.all((value == 0) | (value == 1)):
            return tensor
    return None


def _draw(run: Run, source: int, mask: int) -> _Draw | None:
    """None unless the mask zeroes an activation."""
    graph, value, last = run.graph, run.graph.values[mask], mask
    chain: list[int] = []
    while not chain or graph.nodes[chain[-1]].outputs[0] not in graph.data:
        last = graph.nodes[chain[-1]].outputs[0] if chain else mask
        if not graph.readers.get(last):
            return None
        chain.append(graph.readers[last][0])
    end, spread = graph.nodes[chain[-1]].outputs[0], graph.values[last]
    asked = [Replay(tuple(chain), {mask: np.full_like(value, on)}, (end,)) for on in (False, True)]
    passes = [bool(result.values and result.values[0].any()) for result in run.side.replay(asked)]
    if end not in graph.signals or passes[0] == passes[1]:
        return None
    owners = np.arange(value.size).reshape(spread.shape if spread.size == value.size else value.shape)
    try:
        owners = np.broadcast_to(owners, graph.values[end].shape)
    except ValueError:
        return None
    share = _share_of_ones(run, source, mask)
    rate = share and (1 - share if passes[1] else share)
    return _Draw(graph.nodes[source].outputs[0], mask, chain[-1], end, passes[1], owners, rate)


def _share_of_ones(run: Run, source: int, mask: int) -> float | None:
    """As the draw states it, or else as the number with which a uniform draw is compared."""
    graph = run.graph
    drawn = graph.nodes[source].outputs[0]
    if drawn == mask:
        stated = graph.nodes[source].args.get("p")
        return float(stated) if isinstance(stated, int | float) else None
    nodes = graph.cone([mask], {drawn}).nodes
    numbers = [graph.values[t].item() for t in graph.reads(nodes) if t != drawn and graph.values[t].size == 1]
    numbers += [x for at in nodes for x in graph.nodes[at].args.values()]
    numbers += [
        graph.values[t].item() for at in nodes for t in graph.nodes[at].outputs if not graph.values[t].ndim
    ]
    for level in dict.fromkeys(y for x in numbers if isinstance(x, float) and 0 < x < 1 for y in (x, 1 - x)):
        feeds = (np.full_like(graph.values[drawn], level + nudge) for nudge in (-_NUDGE, _NUDGE))
        below, above = run.side.replay([Replay(nodes, {drawn: feed}, (mask,)) for feed in feeds])
        if below.values and above.values and below.values[0].all() != above.values[0].all():
            return level if below.values[0].all() else 1 - level
    return None


def _paired(pair: Pair, theirs: Sequence[_Draw], ours: Sequence[_Draw]) -> list[tuple[_Draw, _Draw, Layout]]:
    """By what they are applied to when nothing is dropped, since the order of calls may differ.

    After a fault the values no longer match, and the order has to do.
    """
    plain = _undropped(pair.reference, theirs), _undropped(pair.port, ours)
    free, found = dict.fromkeys(theirs), {}
    for second, first in product(ours, theirs):
        if second in found or first not in free or first not in plain[0] or second not in plain[1]:
            continue
        expected, actual = plain[0][first], plain[1][second]
        for layout in layouts(expected.shape, actual.shape):
            here, there = layout.sample
            if distance(expected.flat[here], actual.flat[there]) < 8 * MATCH * norm(expected.flat[here]):
                found[second] = first, second, layout
                del free[first]
                break
    known = {layout for _, _, layout in found.values()}
    for second in (draw for draw in ours if draw not in found):
        if first_free := next((draw for draw in free if draw.owners.size == second.owners.size), None):
            options = layouts(first_free.owners.shape, second.owners.shape)
            found[second] = first_free, second, min(options, key=lambda layout: layout not in known)
            del free[first_free]
    return list(found.values())


def _undropped(run: Run, draws: Sequence[_Draw]) -> dict[_Draw, Array]:
    """Of unit length, as a side may scale before its mask or after it."""
    feeds = {draw.mask: np.full_like(run.graph.values[draw.mask], draw.keeps) for draw in draws}
    nodes = tuple(run.graph.after(feeds, run.graph.live))
    values = run.replay(Replay(nodes, feeds, tuple(draw.end for draw in draws))).values
    return {draw: value / (norm(value) or 1) for draw, value in zip(draws, values, strict=False)}


def _finding(pair: Pair, first: _Draw, second: _Draw, cause: str, words: str, fix: str) -> Finding:
    theirs, ours = (
        place_of(run.graph, [draw.node], draw.end)
        for run, draw in ((pair.reference, first), (pair.port, second))
    )
    return Finding(
        side=pair.port.name,
        phase="forward",
        tensor=ours.tensor,
        lines=ours.lines,
        cause=cause,
        confirmed=True,
        fix=fix,
        summary=f"the port {words}",
        reference_tensor=theirs.tensor,
        reference_lines=theirs.lines,
    )
