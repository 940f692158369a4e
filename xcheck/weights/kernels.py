"""Pairing kernels by shape and by the kernels that come before them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np

from xcheck.tape.data import Array
from xcheck.weights.choices import Chooser, Rules
from xcheck.weights.columns import Columns, arrangements
from xcheck.weights.uses import Kernel, Use

_GATE_ORDERS: dict[int, list[tuple[int, ...]]] = {
    3: [(1, 0, 2)],  # zrn for rzn
    4: [(0, 2, 1, 3), (0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2)],  # igfo, iofg from either side, ifog
}


class KernelPairs:
    def __init__(
        self, theirs: Sequence[Kernel], ours: Sequence[Kernel], rules: Rules, chooser: Chooser
    ) -> None:
        self._rules, self._chooser = rules, chooser
        self.atoms: list[tuple[Columns, Columns]] = []
        """The port's columns, and the reference's that they are."""
        self._bits: dict[int, int] = defaultdict(int)
        self._free, self._waiting = list(map(Columns.of, theirs)), list(map(Columns.of, ours))
        self._paired = 0
        while self._waiting:
            self._pair_family(self._leader())

    def distance(self, ours: Use, theirs: Use) -> int:
        """How many kernels and inputs come before only one of the two."""
        wanted = ours.upstream & ours.uses.input_bits
        for bit, bits in self._bits.items():
            wanted |= bits if ours.upstream & bit else 0
        return (theirs.upstream ^ wanted).bit_count()

    def _family(self, columns: Columns) -> list[Columns]:
        pins = self._rules.pins(columns.kernel.name)
        return [c for c in self._waiting if c.is_beside(columns) and self._rules.pins(c.kernel.name) == pins]

    def _leader(self) -> Columns:
        """The first kernel, or its partner if that has fewer alternatives and can be placed already."""
        first = self._waiting[0]
        partner = next((c for c in self._waiting if _is_partner(c.kernel, first.kernel)), None)
        if partner and not any(c.kernel.bit & partner.kernel.upstream for c in self._waiting):
            return min(first, partner, key=lambda columns: len(self._family(columns)))
        return first

    def _pair_family(self, leader: Columns) -> None:
        """Pair a kernel together with those that read the same tensor."""
        first = leader.kernel
        fitting = [c for c in self._free if c.kernel.fan_in == first.fan_in]
        fitting = [c for c in fitting if self._rules.allows(first.name, c.kernel.name)]
        families = {c.kernel.upstream: c.kernel for c in fitting}
        family = self._family(leader)
        # Otherwise a layer of the wrong width would be cut to fit.
        is_even = (
            len(
                {
                    sum(len(c) for c in side if c.kernel.fan_in == first.fan_in)
                    for side in (self._waiting, self._free)
                }
            )
            == 1
        )
        # A kernel that waits for others must not be taken early, unless those others can never pair.
        shapes = {c.kernel.fan_in for c in self._waiting}
        pending = (
            reduce(or_, (c.kernel.bit for c in self._free if c.kernel.fan_in in shapes), 0) & ~self._paired
        )
        for nearest in sorted(
            families.values(), key=lambda k: (bool(k.upstream & pending), self.distance(first, k))
        ):
            theirs = [c for c in fitting if c.kernel.upstream == nearest.upstream]
            for group in (family, [leader]):
                if options := arrangements(group, theirs, by_value=self._rules.by_value, may_split=is_even):
                    for ours, source in options[self._chooser.choose(first, "order", len(options))].atoms:
                        self._pair(*self._regated(ours, source))
                    return
        self._waiting.remove(leader)

    def _regated(self, ours: Columns, theirs: Columns) -> tuple[Columns, Columns]:
        """A hand-written cell may use any stock order of gates."""
        kernels = ours.kernel, theirs.kernel
        is_whole = len(ours) == ours.kernel.width == theirs.kernel.width
        if (
            not is_whole
            or all(k.gates for k in kernels)
            or not any(k.gates or _is_in_loop(k) for k in kernels)
        ):
            return ours, theirs
        counts = [len(k.gates) for k in kernels if k.gates] or [n for n in _GATE_ORDERS if len(ours) % n == 0]
        orders = [(0,), *(order for count in counts for order in _GATE_ORDERS[count])]
        options = [
            (ours, theirs.regated(o)) if ours.kernel.gates else (ours.regated(o), theirs) for o in orders
        ]
        if self._rules.by_value:
            options.sort(key=lambda pair: not pair[0].holds(pair[1]))
        return options[self._chooser.choose(ours.kernel, "gates", len(options))]

    def _pair(self, ours: Columns, theirs: Columns) -> None:
        """Kernels whose results are added have the same columns, so partners follow."""
        if not (_has(self._waiting, ours) and _has(self._free, theirs)):
            return
        self.atoms.append((ours, theirs))
        self._bits[ours.kernel.bit] |= theirs.kernel.bit
        self._paired |= theirs.kernel.bit
        self._waiting, self._free = _without(self._waiting, ours), _without(self._free, theirs)
        mine = next((c.kernel for c in self._waiting if _is_partner(c.kernel, ours.kernel)), None)
        source = next((c.kernel for c in self._free if _is_partner(c.kernel, theirs.kernel)), None)
        if mine and source and mine.fan_in == source.fan_in and self._rules.allows(mine.name, source.name):
            self._pair(Columns(mine, ours.places), Columns(source, theirs.places))


def _is_in_loop(kernel: Kernel) -> bool:
    """Whether it, or its partner, reads its own earlier result."""
    uses, bits = kernel.uses, kernel.bit | (kernel.partner.bit if kernel.partner else 0)
    later = (at for at, found in uses.kernels_at.items() if any(other.bit & bits for other in found))
    return bool(kernel.partner) and any(
        uses.upstream[t] & kernel.bit for at in later for t in uses.graph.nodes[at].inputs
    )


def _is_partner(kernel: Kernel, of: Kernel) -> bool:
    """By their bits, as either may be another reading of the kernel that was named."""
    return kernel is not of and of.partner is not None and bool(kernel.bit & of.partner.bit)


def _has(group: Sequence[Columns], columns: Columns) -> bool:
    return any(c.kernel is columns.kernel and _among(columns.places, c).all() for c in group)


def _without(group: Sequence[Columns], taken: Columns) -> list[Columns]:
    rest = (
        Columns(c.kernel, c.places[~_among(c.places, taken)]) if c.kernel is taken.kernel else c
        for c in group
    )
    return [columns for columns in rest if len(columns)]


def _among(places: Array, columns: Columns) -> Array:
    held = np.zeros(columns.kernel.width, bool)
    held[columns.places] = True
    found: Array = held[places]
    return found
