"""The weight map in words."""

import numpy as np

from xcheck.engine.layout import layouts
from xcheck.engine.pair import Pair
from xcheck.weights.mapping import Piece


def describe(pair: Pair) -> dict[str, str]:
    """For each of the port's weights, how a converter gets it from the reference's."""
    found = {}
    for name, weight in pair.port.own.items():
        if name in pair.map.targets:
            pieces = sorted(pair.map.into(name), key=lambda piece: piece.there.min())
            overlap = sum(piece.there.size for piece in pieces) > weight.value.size
            found[name] = (" + " if overlap else ", then ").join(_piece(pair, p) for p in pieces) or "zeros"
        elif weight.parameter:
            found[name] = "no source"
    return found


def reordered(pair: Pair) -> list[str]:
    """The port's weights that need more than a transposition, which a converter must know."""
    return [
        name
        for name, words in describe(pair).items()
        if any(mark in words for mark in (" then ", " + ", "parts"))
    ]


def _piece(pair: Pair, piece: Piece) -> str:
    source, target = pair.reference.own[piece.reference].value, pair.port.own[piece.port].value
    if piece.here.size < source.size:
        places = np.unravel_index(piece.here[[piece.here.argmin(), piece.here.argmax()]], source.shape)
        cuts = [
            ":" if last - first + 1 == size else f"{first}:{last + 1}"
            for (first, last), size in zip(places, source.shape, strict=True)
        ]
        return f"{piece.reference}[{', '.join(cuts)}]"
    if piece.there.size < target.size:
        return piece.reference
    origin = np.empty(target.size, piece.here.dtype)
    origin[piece.there] = piece.here
    for layout in layouts(source.shape, target.shape):
        here, there = layout.sample
        if np.array_equal(origin[there], here):
            is_split = layout.split != source.shape
            steps = (
                [f".reshape{layout.split}"] if is_split and list(layout.order) != sorted(layout.order) else []
            )
            steps += [f".transpose{layout.order}"] if list(layout.order) != sorted(layout.order) else []
            moved = tuple(layout.split[axis] for axis in layout.order) if steps else source.shape
            return "".join(
                [piece.reference, *steps, f".reshape{target.shape}" if moved != target.shape else ""]
            )
    return (
        f"{piece.reference}, with its gates or parts reordered"
        if source.ndim < 3
        else f"{piece.reference}, flipped or regrouped"
    )
