"""Attention on the right queries, keys and values, grouped into other sequences or heads."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from xcheck.causes.attention.sites import Fused, Site, factors, is_product, sites
from xcheck.causes.evidence import Evidence, Sample
from xcheck.causes.positions.rotations import explained, rotations, unturned
from xcheck.causes.registry import Diagnosis, also
from xcheck.causes.surgery import Twin, Twins, Unfit, error_after, is_close, twins_on
from xcheck.engine.layout import Layout, layouts
from xcheck.engine.measure import norm
from xcheck.ops import attend
from xcheck.tape.data import Array


@dataclass(frozen=True)
class _Mixing:
    """The arrays are (sequences and heads, time, features)."""

    operands: list[Array]
    output: Array
    tensor: int
    layout: Layout
    """From `output` to that tensor."""


@also("tensor-layout", "structure")
def regrouped(seen: Evidence) -> Diagnosis | None:
    """Confirmed if the region agrees once the port's attention returns the reference's values."""
    found = [sites(view) for view in seen.sides]
    if (
        any(len(own) != 1 for own in found)
        or seen.real is None
        or seen.once(explained).fixed_error is not None
    ):
        return None
    both = [own[0] for own in found]
    if any(
        site.logits is not None and site.product not in view.nodes
        for site, view in zip(both, seen.sides, strict=True)
    ):
        return None
    # Values that repeat, as those of a class token do, could not be traced from one side to the other.
    draw = np.random.default_rng(3).standard_normal
    noisy = seen.ask(*(x + x.std() * draw(x.shape) for x in seen.real.inputs))
    if noisy is None:
        return None
    turns = seen.once(rotations)
    with suppress(Unfit):
        theirs, ours = map(_mixing, unturned(turns, twins_on(seen, noisy.inputs)), both)
        if not all(map(_same_values, theirs.operands, ours.operands)):
            return None
        if _same_values(
            *(attend(*map(_unit, side.operands), scale=1.0) for side in (theirs, ours)), repeats=True
        ):
            return None
        errors = (
            _error_with(seen, noisy, {ours.tensor: ours.layout.to_port(y)}) for y in _outputs(theirs, ours)
        )
        error = next((error for error in errors if error is not None), None)
        # If only rearrangements follow, whatever else differs is a matter of layout too.
        ends = zip(seen.sides, (theirs, ours), strict=True)
        if error is not None or all(view.graph.root(view.result) == side.tensor for view, side in ends):
            summary, fix = _words(theirs, ours, seen.port.framework)
            return Diagnosis(
                summary=summary, fix=fix, fixed_error=error, node=both[1].product or both[1].node
            )
    return None


def _error_with(seen: Evidence, sample: Sample, feeds: dict[int, Array]) -> float | None:
    def repair(twins: Twins) -> Twins:
        first, second = unturned(seen.once(rotations), twins)
        return first, second.fed(feeds)

    return error_after(seen, repair, [sample])


def _mixing(twin: Twin, site: Site) -> _Mixing:
    view, graph = twin.view, twin.view.graph
    if site.product is None:
        fused = Fused(view.nodes[site.node])
        tensor = fused.node.outputs[0]
        [actual] = twin.read(tensor)
        *operands, output = (
            x.reshape(-1, *x.shape[-2:]) for x in (*fused.operands(twin), fused.split(0, actual))
        )
    else:
        shares = set(graph.made_by(site.tail))
        mixes = [
            at
            for at in view.of_kind("matmul")
            if is_product(graph, at) and shares.intersection(view.nodes[at].inputs)
        ]
        if len(mixes) != 1:
            raise Unfit
        node = view.nodes[mixes[0]]
        tensor = node.outputs[0]
        [actual] = twin.read(tensor)
        weights, values = factors(twin, mixes[0])[:: 1 if node.inputs[0] in shares else -1]
        operands = [*factors(twin, site.product), values.swapaxes(1, 2)]
        if len({len(x) for x in (*operands, weights)}) > 1 or values.shape[-1] not in (
            x.shape[1] for x in operands[:2]
        ):
            raise Unfit
        if operands[1].shape[1] != values.shape[-1]:
            operands[:2] = operands[1::-1]
        output = weights @ operands[2]
    for layout in _layouts(output, actual):
        if is_close(actual, layout.to_port(output)):
            return _Mixing(operands, output, tensor, layout)
    raise Unfit


def _layouts(output: Array, actual: Array) -> list[Layout]:
    """Also those that merge the heads of each sequence into its features."""
    shape = (len(actual), len(output) // len(actual), *output.shape[1:])
    merging = (
        [Layout(output.shape, actual.shape, shape, (0, 2, 1, 3))] if len(output) % len(actual) == 0 else []
    )
    return [*layouts(output.shape, actual.shape), *merging]


def _unit(x: Array) -> Array:
    """One side may have scaled its queries already."""
    scaled: Array = x / (np.abs(x).max() or 1)
    return scaled


def _same_values(first: Array, second: Array, *, repeats: bool = False) -> bool:
    """Unless `repeats` count, keys that are shared by several heads are taken once."""
    first, second = (
        np.sort(x, axis=None) if repeats or first.size == second.size else np.unique(x)
        for x in (first, second)
    )
    return norm(first) > 0 and is_close(_unit(first), _unit(second))


def _outputs(theirs: _Mixing, ours: _Mixing) -> list[Array]:
    """The reference's output as it is, and reordered as the port's queries or values are."""
    if theirs.output.size != ours.output.size:
        return []
    found = [theirs.output.reshape(ours.output.shape)]
    for wanted, actual in zip(theirs.operands[::2], ours.operands[::2], strict=True):
        if wanted.shape == theirs.output.shape and actual.shape == ours.output.shape:
            moved = np.empty(actual.size)
            moved[np.argsort(actual, axis=None)] = theirs.output.ravel()[np.argsort(wanted, axis=None)]
            found.append(moved.reshape(actual.shape))
    return found


def _words(theirs: _Mixing, ours: _Mixing, framework: str) -> tuple[str, str]:
    (_, wanted, width), (_, actual, own_width) = (side.operands[1].shape for side in (theirs, ours))
    if wanted != actual:
        fix = "pass batch_first=True, or transpose" if framework == "torch" else "transpose"
        return (
            f"the port attends along an axis of length {actual}, and the reference along one of {wanted}",
            f"{fix} so that attention runs along time, with the axes (batch, heads, time, features)",
        )
    if width != own_width:
        return (
            f"the port's heads have {own_width} features, and the reference's {width}",
            f"use heads of {width} features",
        )
    if _same_values(theirs.operands[0].sum(axis=(1, 2)), ours.operands[0].sum(axis=(1, 2))):
        return (
            "the port pairs the queries with the keys or values of other heads than the reference",
            "split keys and values into heads as the queries are; "
            "with shared keys, check whether each head is repeated in place or all are tiled",
        )
    return (
        "the port groups the same queries, keys and values into other heads or sequences than the reference",
        "reshape to (batch, time, heads, features) and then transpose, as the reference does",
    )
