"""Finding rotary position steps in a region, and reading their settings off."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from xcheck.causes.attention.shares import Difference, difference
from xcheck.causes.evidence import Evidence, View
from xcheck.causes.positions.frequencies import settings_of
from xcheck.causes.surgery import Twin, Twins, Unfit, error_after, is_close, twins_on
from xcheck.ops.attention import rotate
from xcheck.tape.data import Array

_LONGEST = 48  # Ops in one rotation.
_PAIRS = {True: "pairs (2j, 2j + 1)", False: "pairs (j, j + d/2)"}


@dataclass(frozen=True)
class Rotation:
    start: int
    end: int
    nodes: tuple[int, ...]
    settings: dict[str, str]
    """In words, by name."""


@dataclass(frozen=True)
class Explained:
    """Rotations and softmaxes may differ in one region, so they are fitted together."""

    shares: Difference | None = None
    rotations: tuple[list[Rotation], list[Rotation]] | None = None
    """Set if they are to blame."""
    fixed_error: float | None = None
    """None if neither explains the region."""


def explained(seen: Evidence) -> Explained:
    if shares := difference(seen):
        return Explained(shares, None, shares.fixed_error)
    if not any(both := seen.once(rotations)):
        return Explained()
    if (error := error_after(seen, lambda twins: unturned(both, twins))) is not None:
        return Explained(None, both, error)
    if shares := difference(seen, lambda twins: unturned(both, twins)):
        return Explained(shares, both, shares.fixed_error)
    return Explained()


def rotations(seen: Evidence) -> tuple[list[Rotation], list[Rotation]]:
    if not any(next(_seeds(view), None) is not None for view in seen.sides) or seen.real is None:
        return [], []
    theirs, ours = map(_rotations_of, twins_on(seen, seen.real.inputs))
    return theirs, ours


def unturned(both: tuple[list[Rotation], list[Rotation]], twins: Twins) -> Twins:
    """The twins with every rotation left out."""
    found = []
    for twin, own in zip(twins, both, strict=True):
        for rotation in own:
            shape = twin.view.graph.values[rotation.end].shape
            twin = twin.fed({rotation.end: twin.read(rotation.start)[0].reshape(shape)})
        found.append(twin)
    return found[0], found[1]


def _rotations_of(twin: Twin) -> list[Rotation]:
    found: list[Rotation] = []
    for seed in _seeds(twin.view):
        if not any(seed in rotation.nodes for rotation in found):
            for block in _blocks(twin.view, seed):
                with suppress(Unfit):
                    found.append(replace(block, settings=_settings(twin, block)))
                    break
    return found


def _flowing(view: View, at: int) -> list[int]:
    """The node's activations, complex ones included."""
    graph = view.graph
    inputs = dict.fromkeys(graph.nodes[at].inputs)
    return [
        t
        for t in inputs
        if t in graph.signals or (graph.values[t].dtype.kind == "c" and graph.cone([t], graph.signals).edge)
    ]


def _seeds(view: View) -> Iterator[int]:
    """The ops that combine an activation with what could be a table of sines or cosines."""
    graph = view.graph
    for at, node in view.nodes.items():
        if node.kind in ("mul", "other") and len(flowing := _flowing(view, at)) == 1:
            tables = (graph.values[t] for t in node.inputs if t not in flowing)
            if any(_is_wave(table) for table in tables):
                yield at


def _is_wave(table: Array) -> bool:
    if table.dtype.kind not in "fc" or table.squeeze().ndim < 2:
        return False
    sizes = np.abs(table)
    return bool(sizes.max() <= 1.001 and (table.dtype.kind == "c" or ((sizes > 0) & (sizes < 1)).any()))


def _blocks(view: View, seed: int) -> Iterator[Rotation]:
    """Groups of ops around the seed that take one tensor to one of its size, the smallest first."""
    graph, start = view.graph, _flowing(view, seed)[0]
    while True:
        if start in graph.signals:
            yield from _block_from(view, start, seed)
        at = graph.producer.get(start, -1)
        if (
            at not in view.nodes
            or graph.nodes[at].kind not in ("move", "cast", "neg", "other")
            or not _flowing(view, at)
        ):
            return
        start = _flowing(view, at)[0]


def _block_from(view: View, start: int, seed: int) -> Iterator[Rotation]:
    graph = view.graph
    later = [
        at
        for at in graph.after([start], view.positions)
        if graph.readers.keys() & graph.nodes[at].outputs or view.result in graph.nodes[at].outputs
    ]
    for count, at in enumerate(later[:_LONGEST], 1):
        end, nodes = graph.nodes[at].outputs[0], later[:count]
        made = {start, *(t for node in nodes for t in graph.nodes[node].outputs)}
        if not made.issuperset(_flowing(view, at)):
            return
        is_closed = not any(made.difference([end]).intersection(graph.nodes[n].inputs) for n in later[count:])
        if (
            seed in nodes
            and is_closed
            and end in graph.signals
            and graph.values[end].size == graph.values[start].size
        ):
            yield Rotation(start, end, tuple(nodes), {})
            return


def _settings(twin: Twin, block: Rotation) -> dict[str, str]:
    """Asks for the images of each pair's unit vectors. Raises `Unfit` if the block does more."""
    shape = twin.view.graph.values[block.start].shape
    is_folded = len(shape) > 3 and 2 in shape[-2:] and (shape[-1] == 2 or len(shape) > 4)
    plain = (*shape[:-2], shape[-2] * shape[-1]) if is_folded else shape
    if len(plain) < 2 or plain[-1] % 2:
        raise Unfit

    def turned(x: Array) -> Array:
        fed = np.broadcast_to(x, plain).reshape(shape)
        return twin.fed({block.start: fed}).read(block.end)[0].reshape(plain)

    x = np.random.default_rng(0).standard_normal(plain)
    y = turned(x)
    for reads in (False, True):
        is_first = np.arange(plain[-1]) % 2 == 0 if reads else np.arange(plain[-1]) < plain[-1] // 2
        images = turned(is_first * 1.0), turned(~is_first * 1.0)
        for writes in (reads, not reads):
            (a, c), (b, d) = (_halves(image, writes) for image in images)
            first, second = _halves(x, reads)
            fits = is_close(
                np.stack(_halves(y, writes)), np.stack([a * first + b * second, c * first + d * second])
            )
            if fits and np.allclose([np.hypot(a, b), np.hypot(c, d)], 1, atol=1e-5):
                found = {
                    "pairs": _PAIRS[reads] + (f" written back as {_PAIRS[writes]}" if writes != reads else "")
                }
                found["width"] = f"{plain[-1]} features"
                is_proper = is_close(
                    np.stack(_halves(rotate(x, a, c, reads), reads)), np.stack(_halves(y, writes))
                )
                found["form"] = (
                    "a true rotation" if is_proper else "sines and cosines that do not rotate those pairs"
                )
                return found | (_angles(a + 1j * c) if is_proper else {})
    raise Unfit


def _halves(x: Array, interleaved: bool) -> list[Array]:
    return [x[..., 0::2], x[..., 1::2]] if interleaved else np.split(x, 2, axis=-1)


def _angles(turns: Array) -> dict[str, str]:
    varying = [axis for axis in range(turns.ndim - 1) if not np.allclose(turns, turns.take([0], axis))]
    if len(varying) != 1:
        return {}
    time = turns.shape[varying[0]]
    table = np.moveaxis(turns, varying[0], -2).reshape(-1, time, turns.shape[-1])[0]
    return {"axis": f"an axis of length {time} as time"} | settings_of(table)
