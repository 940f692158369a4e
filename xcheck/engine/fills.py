"""Masks that hold on any scores.

A fill of -100 or -1e4 masks ordinary scores as well as minus infinity does. A probe's scores can outweigh it,
and two correct attentions would then differ. So for such a probe, every fill is made boundless.
"""

from collections.abc import Sequence

import numpy as np

from xcheck.engine.graph import Graph
from xcheck.tape.data import Array, is_float

_LEAST, _SURE, _BOUNDLESS = 20.0, 1e3, 1e30


def fill_offsets(graph: Graph, nodes: Sequence[int]) -> dict[int, Array]:
    """What to add to each tensor that brings a fill into the scores."""
    offsets = {}
    for node in (graph.nodes[at] for at in nodes if graph.computes(at)):
        if node.kind in ("add", "sub", "attention", "opaque") or node.op.startswith(("baddbmm", "Attention")):
            found = {t: _added(graph.values[t]) for t in node.inputs if t not in graph.signals}
        elif node.kind == "other":
            found = {t: _written(graph.values[t]) for t in node.outputs}
        else:
            continue
        for tensor, fills in found.items():
            if fills is not None:
                offsets[tensor] = np.where(fills, np.sign(graph.values[tensor]) * _BOUNDLESS, 0)
    return offsets


def _added(mask: Array) -> Array | None:
    """The fills in an additive mask, which may hold a position bias too."""
    if not is_float(mask):
        return None
    sizes = np.abs(mask)
    is_plain = len(np.unique(sizes[sizes > 0])) <= 2
    fills = (sizes >= (_LEAST if is_plain else _SURE)) & (sizes < _BOUNDLESS)
    return fills if fills.any() and not fills.all() else None


def _written(scores: Array) -> Array | None:
    """The fills that a `where` has written: one very low value, again and again."""
    if not (is_float(scores) and scores.size and -_BOUNDLESS < (low := scores.min()) <= -_LEAST):
        return None
    fills: Array = scores == low
    return fills if 1 < np.count_nonzero(fills) < scores.size else None
