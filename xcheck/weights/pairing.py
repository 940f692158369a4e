"""Pairing weights by role, shape and place in the graph. What stays ambiguous becomes a `Choice`."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from xcheck.engine.layout import layouts
from xcheck.tape.data import Array, Role
from xcheck.weights import names
from xcheck.weights.columns import Columns, arrangements
from xcheck.weights.mapping import Move, Piece, WeightMap
from xcheck.weights.uses import Kernel, Use, Uses

_STATISTICS = ("mean", "variance")
_Positions = Callable[[], Array | None]


@dataclass(frozen=True)
class Choice:
    """A pairing that shapes do not settle. Option 0 is the likeliest."""

    key: str
    kind: str
    """Equal for the same choice in every block."""
    options: int
    node: int
    """The first of the port's nodes that it affects."""


@dataclass(frozen=True)
class Rules:
    pinned: Mapping[str, str]
    """The user's own pairs of weights or modules, port first."""
    by_value: bool
    """The port has loaded the reference's weights itself, so equal values belong together."""


class Pairing:
    """`picks` holds an option for a choice's key, or for its kind."""

    def __init__(self, reference: Uses, port: Uses, rules: Rules, picks: Mapping[str, int]) -> None:
        self.reference, self.port, self.rules, self.picks = reference, port, rules, picks
        self.choices: list[Choice] = []
        self.pairs: list[tuple[Use, Use]] = []
        self._moves: list[Move] = []
        self._zeroed: list[str] = []
        self._done: set[Use] = set()
        self._bits: dict[int, int] = defaultdict(int)
        self._free = [Columns.of(kernel) for kernel in reference.kernels]
        waiting = [Columns.of(kernel) for kernel in port.kernels]
        self._atoms: list[tuple[Columns, Columns]] = []
        while waiting:
            waiting = self._pair_family(waiting)
        self._pair_biases()
        self._pair_others()
        self._pair_leftovers()

    @cached_property
    def anchors(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = defaultdict(list)
        for ours, theirs in self.pairs:
            if isinstance(ours, Kernel) and theirs.node not in found[ours.node]:
                found[ours.node].append(theirs.node)
        return dict(found)

    @cached_property
    def map(self) -> WeightMap:
        shapes = {name: weight.value.shape for name, weight in self.port.run.own.items()}
        return WeightMap(self._moves, shapes, self._zeroed)

    def _move(
        self, ours: Use, theirs: Use, there: _Positions, here: _Positions, *, adds: bool = False
    ) -> None:
        def find() -> list[Piece]:
            targets, sources = there(), here()
            if targets is None or sources is None:
                return []
            return [
                Piece(name, source, places[part], origins)
                for name, which, places in self.port.positions.by_weight(targets.reshape(-1))
                for source, part, origins in self.reference.positions.by_weight(sources.reshape(-1)[which])
            ]

        self._moves.append(Move(ours.sources, theirs.sources, find, adds))
        self.pairs.append((ours, theirs))
        self._done |= {ours, theirs}

    def _choose(self, use: Use, topic: str, options: int, default: int = 0) -> int:
        key, kind = (
            f"{topic} of {use.name} at {use.node}",
            f"{topic} of {names.family(use.name)} in {options}",
        )
        if options > 1:
            self.choices.append(Choice(key, kind, options, use.node))
        return (self.picks.get(key, self.picks.get(kind, 0)) + default) % options

    def _allows(self, ours: str, theirs: str) -> bool:
        pins = self.rules.pinned.items()
        held = [source for target, source in pins if names.is_within(ours, target)]
        if held:
            return any(names.is_within(theirs, source) for source in held)
        return not any(names.is_within(theirs, source) for _, source in pins)

    def _cost(self, ours: Use, theirs: Use, wanted: int) -> tuple[bool, bool, int]:
        is_equal = self.rules.by_value and same_elements(ours.value, theirs.value)
        return not is_equal, ours.role.name != theirs.role.name, (theirs.upstream ^ wanted).bit_count()

    def _translated(self, upstream: int) -> int:
        wanted = 0
        for bit, bits in self._bits.items():
            if upstream & bit:
                wanted |= bits
        return wanted

    def _pair_family(self, waiting: list[Columns]) -> list[Columns]:
        """Pair the first waiting kernel, with those that read the same tensor; return the rest."""
        first = waiting[0].kernel
        wanted = self._translated(first.upstream)
        fitting = [
            free
            for free in self._free
            if free.kernel.fan_in == first.fan_in and self._allows(first.name, free.kernel.name)
        ]
        fitting.sort(key=lambda free: self._cost(first, free.kernel, wanted)[2:])
        ours = [c for c in waiting if c.is_beside(waiting[0]) and self._pins(c) == self._pins(waiting[0])]
        for nearest in fitting:
            theirs = [free for free in fitting if free.is_beside(nearest)]
            for group in (ours, ours[:1]):
                if options := arrangements(group, theirs, by_value=self.rules.by_value):
                    option = options[self._choose(first, "order", len(options))]
                    for mine, source in option.atoms:
                        self._pair_columns(mine, source)
                    self._free = [free for free in self._free if free not in theirs] + option.reference_rest
                    self._free.sort(key=lambda free: free.kernel.bit)
                    return [*option.port_rest, *(c for c in waiting if c not in group)]
        return waiting[1:]

    def _pins(self, columns: Columns) -> list[str]:
        return [target for target in self.rules.pinned if names.is_within(columns.kernel.name, target)]

    def _pair_columns(self, ours: Columns, theirs: Columns) -> None:
        mine, source = ours.kernel, theirs.kernel
        gated = mine if mine.gates else source
        if bool(mine.gates) != bool(source.gates) and len(ours) == gated.width:
            ours, theirs = self._regated(ours, theirs, gated)
        rows = 0
        if len(mine.shape) != len(source.shape):  # A convolution against a dense layer on its patches.
            rows = self._choose(mine, "rows", 2)
        self._move(mine, source, partial(ours.positions, source, rows), partial(theirs.positions, mine, rows))
        self._bits[mine.bit] |= source.bit
        self._atoms.append((ours, theirs))

    def _regated(self, ours: Columns, theirs: Columns, gated: Kernel) -> tuple[Columns, Columns]:
        """A hand-written cell against a stock one may use any stock order, the same in all its weights."""
        orders = Columns.GATE_ORDERS[len(gated.gates)]
        partner = gated.partner
        leader = min((gated, partner or gated), key=lambda kernel: kernel.bit)
        stand_in = Use(leader.uses, leader.name, leader.role, 0, leader.tensor)
        order = orders[self._choose(stand_in, "gates", len(orders))]
        return (ours, theirs.regated(order)) if gated is ours.kernel else (ours.regated(order), theirs)

    def _pair_biases(self) -> None:
        """Where results are added, only the sum of their biases counts."""
        for ours, theirs in self._atoms:
            mine, source = ours.kernel, theirs.kernel
            spare = mine.partner.biases if mine.partner and not mine.biases else []
            if (targets := mine.biases or spare) and source.biases:
                for bias in source.biases:
                    there, here = partial(ours.of_bias, targets[0]), partial(theirs.of_bias, bias)
                    self._move(targets[0], bias, there, here, adds=True)
                self._done |= set(targets)
                self._zeroed += [bias.name for bias in targets[1:]]
            elif mine.biases and source.partner and source.partner.biases:
                self._done |= set(mine.biases)
                self._zeroed += [bias.name for bias in mine.biases]

    def _pair_others(self) -> None:
        free = [use for use in self.reference.others if use not in self._done and is_learned(use)]
        for ours in self.port.others:
            if ours in self._done or not is_learned(ours):
                continue
            wanted = self._translated(ours.upstream)
            fitting = [t for t in free if t.value.size == ours.value.size and self._allows(ours.name, t.name)]
            fitting = [t for t in fitting if _can_stand_for(ours, t, (t.upstream ^ wanted).bit_count())]
            if not fitting:
                continue
            costs = [
                (*self._cost(ours, t, wanted), names.label(ours.name) != names.label(t.name)) for t in fitting
            ]
            tied = [use for use, cost in zip(fitting, costs, strict=True) if cost == min(costs)]
            theirs = tied[self._choose(ours, "source", min(len(tied), 3))]
            free.remove(theirs)
            self._pair_whole(ours, theirs)

    def _pair_leftovers(self) -> None:
        """Parameters that are unused, or used in different ways, pair by shape alone."""
        ours, theirs = (
            [
                Use(uses, name, Role(0, "table"), 0, uses.graph.tape.weights[name])
                for name, weight in uses.run.own.items()
                if weight.parameter and name not in named and name in uses.graph.tape.weights
            ]
            for uses in (self.port, self.reference)
            for named in [{name for use in self._done if use.uses is uses for name in use.sources}]
        )
        for use in ours:
            shape = sorted(use.value.squeeze().shape)
            fitting = (t for t in theirs if sorted(t.value.squeeze().shape) == shape)
            if source := next((t for t in fitting if self._allows(use.name, t.name)), None):
                theirs.remove(source)
                self._pair_whole(use, source)

    def _pair_whole(self, ours: Use, theirs: Use) -> None:
        options = layouts(theirs.value.shape, ours.value.shape)[:6]
        layout = options[self._choose(ours, "layout", len(options))]

        def arranged() -> Array | None:
            positions = theirs.positions()
            return None if positions is None else layout.to_port(positions)

        self._move(ours, theirs, ours.positions, arranged)


def is_learned(use: Use) -> bool:
    """Masks and fixed tables are each side's own, and under test; running statistics are not."""
    if use.uses.run.own[use.name].parameter:
        return True
    beside = {other.role.name for other in use.uses.others if other.upstream == use.upstream}
    return use.role.name in _STATISTICS and "variance" in beside


def _can_stand_for(ours: Use, theirs: Use, distance: int) -> bool:
    """A missing weight must stay missing, and not take the place of a later one."""
    roles = {ours.role.name, theirs.role.name}
    if math.prod(sorted(ours.value.shape)[:-1]) > 1 or "table" in roles:
        return not roles & set(_STATISTICS)
    return len(roles) == 1 and (distance == 0 or (ours.host is None) == (theirs.host is None))


def same_elements(first: Array, second: Array) -> bool:
    if first.size != second.size or not first.size:
        return False
    return bool(first.min() == second.min() < first.max() == second.max())


def contradictions(pairs: Sequence[tuple[Use, Use]]) -> list[tuple[str, str]]:
    found = ((ours.name, theirs.name) for ours, theirs in pairs if isinstance(ours, Kernel))
    return [pair for pair in dict.fromkeys(found) if names.contradict(*pair)]
