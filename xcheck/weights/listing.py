"""The weight map in words."""

import numpy as np

from xcheck.engine.layout import Layout, layouts
from xcheck.engine.pair import Pair
from xcheck.tape.data import Shape
from xcheck.weights.elements import Places, Strided, indices
from xcheck.weights.mapping import Piece


def describe(pair: Pair) -> dict[str, str]:
    """For each of the port's weights, how a converter gets it from the reference's."""
    found = {}
    for name, weight in pair.port.own.items():
        if name in pair.map.targets:
            pieces = pair.map.into(name)
            is_sum = sum(piece.there.size for piece in pieces) > weight.value.size
            found[name] = (" + " if is_sum else "; ").join(_piece(pair, piece) for piece in pieces) or "zeros"
        elif weight.parameter:
            found[name] = "no source"
    return found


def reordered(pair: Pair) -> list[str]:
    """The port's weights that are more than a rearrangement of one weight's axes."""

    def is_plain(piece: Piece) -> bool:
        sizes = pair.port.own[piece.port].value.size, pair.reference.own[piece.reference].value.size
        is_strided = isinstance(piece.here, Strided) and isinstance(piece.there, Strided)
        return sizes[0] == sizes[1] == piece.here.size and (is_strided or _layout(pair, piece) is not None)

    return [name for name in pair.map.targets if [is_plain(piece) for piece in pair.map.into(name)] != [True]]


def _piece(pair: Pair, piece: Piece) -> str:
    source, target = pair.reference.own[piece.reference].value, pair.port.own[piece.port].value
    if piece.here.size < max(source.size, target.size):
        into = f" into {_span(piece.there, target.shape)}" if piece.there.size < target.size else ""
        return f"{piece.reference}{_span(piece.here, source.shape) * (piece.here.size < source.size)}{into}"
    if (layout := _layout(pair, piece)) is None:
        how = "flipped or regrouped" if source.ndim > 2 else "with its gates or parts reordered"
        return f"{piece.reference}, {how}"
    steps, shape = [piece.reference], source.shape
    if list(layout.order) != sorted(layout.order):
        steps += [f".reshape{layout.split}"] * (layout.split != shape) + [f".transpose{layout.order}"]
        shape = tuple(layout.split[axis] for axis in layout.order)
    return "".join(steps + [f".reshape{target.shape}"] * (shape != target.shape))


def _span(places: Places, shape: Shape) -> str:
    flat = indices(places)
    ends = zip(np.unravel_index([flat.min(), flat.max()], shape), shape, strict=True)
    return f"[{', '.join(':' if b - a + 1 == size else f'{a}:{b + 1}' for (a, b), size in ends)}]"


def _layout(pair: Pair, piece: Piece) -> Layout | None:
    source, target = pair.reference.own[piece.reference].value, pair.port.own[piece.port].value
    origin = np.empty(target.size, np.int64)
    origin[indices(piece.there).reshape(-1)] = indices(piece.here).reshape(-1)
    return next(
        (x for x in layouts(source.shape, target.shape) if (origin[x.sample[1]] == x.sample[0]).all()), None
    )
