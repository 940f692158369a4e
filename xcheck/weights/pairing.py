"""Pairing weights by role, shape and place in the graph."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, partial

from xcheck.engine.layout import layouts
from xcheck.tape.data import Array, Role
from xcheck.weights import names
from xcheck.weights.choices import Chooser, Rules
from xcheck.weights.columns import Columns
from xcheck.weights.elements import Places, indices, rearranged
from xcheck.weights.kernels import KernelPairs
from xcheck.weights.mapping import Move, Piece, WeightMap
from xcheck.weights.readings import reconciled
from xcheck.weights.uses import Kernel, Use, Uses

_STATISTICS = ("mean", "variance")
_MOST_SOURCES, _MOST_LAYOUTS = 3, 6
_Positions = Callable[[], Places | None]


class Pairing:
    def __init__(self, reference: Uses, port: Uses, rules: Rules, picks: Mapping[str, int]) -> None:
        self.reference, self.port, self.rules, self.chooser = reference, port, rules, Chooser(picks)
        self.pairs: list[tuple[Use, Use]] = []
        """The port's use first."""
        self._moves: list[Move] = []
        self._zeroed: list[str] = []
        self._done: set[Use] = set()
        self._kernels = KernelPairs(*reconciled(reference, port), rules, self.chooser)
        self.atoms = self._kernels.atoms
        for ours, theirs in self.atoms:
            self._pair_columns(ours, theirs)
        self._pair_others()
        self._pair_leftovers()

    @cached_property
    def anchors(self) -> dict[int, list[int]]:
        """For each of the port's ops with a kernel or a norm's bias, the reference's with the same one."""
        found: dict[int, dict[int, None]] = defaultdict(dict)
        for ours, theirs in self.pairs:
            is_offset = all(
                u.role.name == "bias" and not u.host and u.value.ndim == 1 for u in (ours, theirs)
            )
            if isinstance(ours, Kernel) or is_offset:
                found[ours.node][theirs.node] = None
        return {node: list(twins) for node, twins in found.items()}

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
                Piece(name, source, _some(places, part), origins)
                for name, which, places in self.port.positions.by_weight(targets)
                for source, part, origins in self.reference.positions.by_weight(_some(sources, which))
            ]

        self._moves.append(Move(ours.sources, theirs.sources, find, adds))
        self.pairs.append((ours, theirs))
        self._done |= {ours, theirs}

    def _pair_columns(self, ours: Columns, theirs: Columns) -> None:
        mine, source = ours.kernel, theirs.kernel
        # A convolution against a dense layer on its patches.
        rows = self.chooser.choose(mine, "rows", 2) if len(mine.shape) != len(source.shape) else 0
        # A square kernel that reads another tensor here may have moved to the other factor of a product.
        is_square = mine.shape == source.shape == (len(ours),) * 2
        turned = is_square and self._kernels.distance(mine, source) and self.chooser.choose(mine, "axes", 2)
        self._move(
            mine,
            source,
            partial(ours.positions, source, rows, turned=bool(turned)),
            partial(theirs.positions, mine, rows),
        )
        # Where results are added, only the sum of their biases counts.
        targets = mine.biases or (mine.partner.biases if mine.partner else [])
        if targets and source.biases:
            for bias in source.biases:
                there, here = partial(ours.of_bias, targets[0]), partial(theirs.of_bias, bias)
                self._move(targets[0], bias, there, here, adds=True)
        if source.biases or (source.partner and source.partner.biases):
            self._done |= set(mine.biases)
            self._zeroed += [bias.name for bias in mine.biases]

    def _pair_others(self) -> None:
        free = [use for use in self.reference.others if use not in self._done and _is_learned(use)]
        for ours in (use for use in self.port.others if use not in self._done and _is_learned(use)):
            fitting = (
                t for t in free if t.value.size == ours.value.size and self.rules.allows(ours.name, t.name)
            )
            if costs := {use: cost for use in fitting if (cost := self._cost(ours, use))}:
                least = min(costs.values())
                tied = [use for use, cost in costs.items() if cost == least]
                theirs = tied[self.chooser.choose(ours, "source", min(len(tied), _MOST_SOURCES))]
                free.remove(theirs)
                self._pair_whole(ours, theirs)

    def _cost(self, ours: Use, theirs: Use) -> tuple[int, ...] | None:
        """None if they cannot pair: a missing weight must not take the place of a later one."""
        roles = {ours.role.name, theirs.role.name}
        is_table = "table" in roles or ours.value.squeeze().ndim > 1
        if len(roles) > 1 and (not is_table or roles & set(_STATISTICS)):
            return None
        distance = self._kernels.distance(ours, theirs)
        if distance and not is_table and (ours.host or theirs.host):
            return None
        is_equal = self.rules.by_value and same_elements(ours.value, theirs.value)
        is_other_shape = sorted(ours.value.squeeze().shape) != sorted(theirs.value.squeeze().shape)
        is_other_host = (ours.host is None) != (theirs.host is None)
        is_other_name = names.label(ours.name) != names.label(theirs.name)
        return not is_equal, is_other_shape, distance, len(roles), is_other_host, is_other_name

    def _pair_leftovers(self) -> None:
        """Parameters that are unused, or used in different ways, pair by shape alone."""
        theirs = self._leftovers(self.reference)
        for use in self._leftovers(self.port):
            shape = sorted(use.value.squeeze().shape)
            fitting = (t for t in theirs if sorted(t.value.squeeze().shape) == shape)
            if source := next((t for t in fitting if self.rules.allows(use.name, t.name)), None):
                theirs.remove(source)
                self._pair_whole(use, source)

    def _leftovers(self, uses: Uses) -> list[Use]:
        paired = {name for use in self._done if use.uses is uses for name in use.sources}
        left = (
            (n, t)
            for n, t in uses.graph.tape.weights.items()
            if uses.run.own[n].parameter and n not in paired
        )
        return [Use(uses, name, Role(0, "table"), min(uses.graph.readers.get(t, [0])), t) for name, t in left]

    def _pair_whole(self, ours: Use, theirs: Use) -> None:
        options = layouts(theirs.value.shape, ours.value.shape)[:_MOST_LAYOUTS]
        layout = options[self.chooser.choose(ours, "layout", len(options))]

        def arranged() -> Places | None:
            positions = theirs.positions()
            return None if positions is None else rearranged(positions, layout.to_port)

        self._move(ours, theirs, ours.positions, arranged)


def _some(places: Places, which: Array | None) -> Places:
    return places if which is None else indices(places).reshape(-1)[which]


def _is_learned(use: Use) -> bool:
    """Masks and fixed tables are each side's own, and under test; running statistics are not."""
    if use.uses.run.own[use.name].parameter:
        return True
    beside = {other.role.name for other in use.uses.others if other.upstream == use.upstream}
    return use.role.name in _STATISTICS and "variance" in beside


def same_elements(first: Array, second: Array) -> bool:
    """A quick test, which constants never pass."""
    if first.size != second.size or not first.size:
        return False
    return bool(
        first.min() == second.min() and (first.size == 1 or first.min() < first.max() == second.max())
    )
