"""The weight map: each of the port's weights as a sum of rearranged pieces of the reference's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xcheck.tape.data import Array, Shape
from xcheck.weights.elements import Places, add, indices, read


@dataclass(frozen=True)
class Piece:
    """`port.flat[there] += reference.flat[here]`."""

    port: str
    reference: str
    there: Places
    here: Places


@dataclass(frozen=True)
class Move:
    """Pieces that are worked out only when needed, as that may take replays."""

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
            found = [
                (p, move.adds) for move in self.targets.get(name, ()) for p in move.pieces if p.port == name
            ]
            self._pieces[name] = list(self._first_sources(found)) if found[1:] else [p for p, _ in found]
        return self._pieces[name]

    def _first_sources(self, found: list[tuple[Piece, bool]]) -> Iterator[Piece]:
        written = np.zeros(self._shapes[found[0][0].port], bool)
        for piece, adds in found:
            taken = read(piece.there, written)
            if adds or not taken.any():
                yield piece
            elif not taken.all():
                there, here = (
                    indices(places).reshape(-1)[~taken.reshape(-1)] for places in (piece.there, piece.here)
                )
                yield Piece(piece.port, piece.reference, there, here)
            add(piece.there, written, np.broadcast_to(True, taken.shape))

    def out_of(self, name: str) -> list[Piece]:
        return [p for target in self.origins.get(name, ()) for p in self.into(target) if p.reference == name]

    def sources(self, name: str) -> list[str]:
        return list(dict.fromkeys(piece.reference for piece in self.into(name)))

    def value(self, name: str, reference: Callable[[str], Array]) -> Array:
        pieces = self.into(name)
        moved = np.zeros(self._shapes[name], reference(pieces[0].reference).dtype if pieces else np.float32)
        for piece in pieces:
            add(piece.there, moved, read(piece.here, reference(piece.reference)))
        return moved

    def gradient(self, name: str, shape: Shape, port: Mapping[str, Array]) -> Array:
        """The gradient for one of the reference's weights, from those for the port's."""
        total = np.zeros(
            shape, np.result_type(float, *(port[n].dtype for n in self.origins.get(name, ()) if n in port))
        )
        for piece in self.out_of(name):
            if piece.port in port:
                add(piece.here, total, read(piece.there, port[piece.port]))
        return total
