"""The weight map: each of the port's weights as a sum of rearranged pieces of the reference's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xcheck.tape.data import Array, Shape


@dataclass(frozen=True)
class Piece:
    """`port.flat[there] += reference.flat[here]`."""

    port: str
    reference: str
    there: Array
    here: Array


@dataclass(frozen=True)
class Move:
    """Pieces that are worked out only when needed, as their indices are as large as the weights."""

    targets: Sequence[str]
    sources: Sequence[str]
    find: Callable[[], list[Piece]]
    adds: bool = False
    """Otherwise a tied weight keeps its first source."""

    @cached_property
    def pieces(self) -> list[Piece]:
        return self.find()


class WeightMap:
    """It is linear, so gradients come back through its transpose."""

    def __init__(
        self, moves: Iterable[Move], shapes: Mapping[str, Shape], zeroed: Iterable[str] = ()
    ) -> None:
        self._shapes = shapes
        self.targets: dict[str, list[Move]] = {name: [] for name in zeroed}
        """The port's weights that it covers. One without pieces is a redundant bias, and gets zeros."""
        self.origins: dict[str, list[str]] = defaultdict(list)
        """The reference's weights that it reads, each with the port's that it may go into."""
        self._pieces: dict[str, list[Piece]] = {}
        for move in moves:
            for name in move.targets:
                self.targets.setdefault(name, []).append(move)
            for name in move.sources:
                self.origins[name] += [target for target in move.targets if target not in self.origins[name]]

    def into(self, name: str) -> list[Piece]:
        if name not in self._pieces:
            moves, pieces = self.targets.get(name, []), []
            written = np.zeros(self._shapes[name], bool).reshape(-1)
            for move in moves:
                for piece in (piece for piece in move.pieces if piece.port == name):
                    if pieces and not move.adds and (taken := written[piece.there]).any():
                        piece = Piece(name, piece.reference, piece.there[~taken], piece.here[~taken])
                    if len(moves) > 1:
                        written[piece.there] = True
                    pieces += [piece] if piece.there.size else []
            self._pieces[name] = pieces
        return self._pieces[name]

    def out_of(self, name: str) -> list[Piece]:
        return [p for target in self.origins.get(name, ()) for p in self.into(target) if p.reference == name]

    def sources(self, name: str) -> list[str]:
        return list(dict.fromkeys(piece.reference for piece in self.into(name)))

    def value(self, name: str, reference: Callable[[str], Array]) -> Array:
        pieces = self.into(name)
        moved = np.zeros(self._shapes[name], reference(pieces[0].reference).dtype if pieces else np.float32)
        for piece in pieces:
            moved.reshape(-1)[piece.there] += reference(piece.reference).reshape(-1)[piece.here]
        return moved

    def gradient(self, name: str, shape: Shape, port: Mapping[str, Array]) -> Array:
        """The gradient for one of the reference's weights, from those for the port's."""
        total = np.zeros(shape)
        for piece in self.out_of(name):
            if piece.port in port:
                total.reshape(-1)[piece.here] += port[piece.port].reshape(-1)[piece.there]
        return total
