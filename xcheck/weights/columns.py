"""Kernels that read one tensor may be fused, split or reordered. These are the ways to pair their columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations

import numpy as np

from xcheck.tape.data import Array
from xcheck.weights import names
from xcheck.weights.elements import Places, rearranged
from xcheck.weights.uses import Kernel, Use

_ALL_ORDERS_UP_TO = 4
_MOST_OPTIONS = 48


@dataclass(eq=False)
class Columns:
    """Some of a kernel's outputs."""

    kernel: Kernel
    places: Array

    @classmethod
    def of(cls, kernel: Kernel) -> "Columns":
        return cls(kernel, kernel.columns)

    def __len__(self) -> int:
        return len(self.places)

    def is_beside(self, other: "Columns") -> bool:
        return (self.kernel.upstream, self.kernel.fan_in) == (other.kernel.upstream, other.kernel.fan_in)

    def regated(self, order: tuple[int, ...]) -> "Columns":
        return Columns(self.kernel, self.places.reshape(len(order), -1)[list(order)].reshape(-1))

    def positions(self, other: Kernel, rows: int, *, turned: bool = False) -> Places | None:
        """Against a dense layer, option 0 of `rows` puts a convolution's channels before its window."""

        def arrange(operand: Array) -> Array:
            kernel = self._of(self.kernel.canonical(operand))
            kernel = kernel.T if turned else kernel
            return np.moveaxis(kernel, -2, 0) if kernel.ndim > len(other.shape) and rows == 0 else kernel

        positions = self.kernel.positions()
        return None if positions is None else rearranged(positions, arrange)

    def of_bias(self, bias: Use) -> Places | None:
        positions = bias.positions()
        return None if positions is None else rearranged(positions, lambda x: self._of(x.reshape(-1)))

    def _of(self, array: Array) -> Array:
        is_range = bool(np.all(np.diff(self.places) == 1))
        return array[..., self.places[0] : self.places[-1] + 1] if is_range else array[..., self.places]

    def holds(self, other: "Columns") -> bool:
        """Whether a few of the columns have the same values, in any order of the rows."""
        step = max(len(self) // 8, 1)
        first, second = (
            np.sort(
                c.kernel.canonical(c.kernel.value)[..., c.places[::step]].reshape(c.kernel.fan_in, -1), axis=0
            )
            for c in (self, other)
        )
        return np.array_equal(first, second)


@dataclass(frozen=True)
class Arrangement:
    atoms: list[tuple[Columns, Columns]]
    """The port's columns and the reference's."""
    rest: int
    """How many of the port's kernels it leaves waiting."""


def arrangements(
    ours: Sequence[Columns], theirs: Sequence[Columns], *, by_value: bool, may_split: bool
) -> list[Arrangement]:
    """The likeliest first; none if the widths do not fit. `may_split` lets part of a kernel be left over."""
    if sorted(map(len, ours)) == sorted(map(len, theirs)) and len(ours) > 1:
        ours, theirs = sorted(ours, key=_branch), sorted(theirs, key=_branch)
    ours, theirs = _by_name(ours), _by_name(theirs)
    reorders_ours = len(ours) > len(theirs)
    found: list[Arrangement] = []
    for order in _orders(ours if reorders_ours else theirs):
        left, right = (order, theirs) if reorders_ours else (ours, order)
        if option := _zipped(left, right, may_split):
            found.append(option)
    # Splitting a kernel that could pair whole is far less likely than pairing it whole.
    fewest = min((len(option.atoms) + option.rest for option in found), default=0)
    found = [option for option in found if len(option.atoms) + option.rest == fewest]
    distinct = {tuple((a.kernel, b.kernel, a.places[0], b.places[0]) for a, b in o.atoms): o for o in found}
    found = list(distinct.values())[:_MOST_OPTIONS]
    found += _interleaved(found[0]) if found else []
    is_named = all(names.label(columns.kernel.name) for columns in (*ours, *theirs))
    if by_value and len(found) > 1 and not is_named:
        found.sort(key=lambda o: -sum(a.holds(b) for a, b in o.atoms))
    return found


def _branch(columns: Columns) -> tuple[int, int, bool]:
    """Tells parallel branches apart: their width, the weights that follow, and whether a pool comes first."""
    kernel, graph = columns.kernel, columns.kernel.uses.graph
    later = sum(other.value.size for other in kernel.uses.kernels if other.upstream & kernel.bit)
    makers = (graph.producer.get(graph.root(tensor)) for tensor in graph.nodes[kernel.node].inputs)
    return len(columns), -later, any(at is not None and graph.nodes[at].kind == "pool" for at in makers)


def _by_name(group: Sequence[Columns]) -> list[Columns]:
    """Query, key and value in that order, however the code orders them."""
    ranks = [names.rank(columns.kernel.name) for columns in group]
    if None in ranks:
        return list(group)
    owners = [names.owner(columns.kernel.name) for columns in group]
    order = sorted(range(len(group)), key=lambda at: (owners.index(owners[at]), ranks[at] or 0))
    return [group[at] for at in order]


def _orders(group: Sequence[Columns]) -> Iterator[Sequence[Columns]]:
    if len(group) <= _ALL_ORDERS_UP_TO:
        yield from permutations(group)
        return
    yield group
    # The same order in each cell of a bidirectional layer, or in each block's cross attention.
    for size in (size for size in (2, 3, 4) if len(group) % size == 0):
        for order in permutations(range(size)):
            yield [group[start + at] for start in range(0, len(group), size) for at in order]
    yield [*group[len(group) // 2 :], *group[: len(group) // 2]]
    for first, second in list(combinations(range(len(group)), 2))[: 4 * _MOST_OPTIONS]:
        swapped = list(group)
        swapped[first], swapped[second] = group[second], group[first]
        yield swapped


def _zipped(ours: Sequence[Columns], theirs: Sequence[Columns], may_split: bool) -> Arrangement | None:
    """Lay both rows of kernels side by side, cutting a wide kernel where narrow ones end."""
    left, right, atoms = list(ours), list(theirs), []
    is_exact = sum(map(len, ours)) == sum(map(len, theirs))
    while left and right:
        width = min(len(left[0]), len(right[0]))
        wide = max(left[0], right[0], key=len)
        gates = len(wide.kernel.gates)
        is_part = wide.kernel.width % width == 0 or (gates and width % (wide.kernel.width // gates) == 0)
        if len(wide) > width and not (is_exact or (is_part and may_split)):
            return None
        taken = []
        for row in (left, right):
            head = row.pop(0)
            taken.append(Columns(head.kernel, head.places[:width]))
            if len(head) > width:
                row.insert(0, Columns(head.kernel, head.places[width:]))
        atoms.append((taken[0], taken[1]))
    return Arrangement(atoms, len(left))


def _interleaved(option: Arrangement) -> list[Arrangement]:
    """One fused kernel may hold its parts head by head: q, k, v of the first head, then of the second."""
    count, width = len(option.atoms), len(option.atoms[0][0])
    found = []
    for side in (0, 1):
        fused = option.atoms[0][side].kernel
        if (
            count < 2
            or fused.gates
            or any(a[side].kernel is not fused or len(a[0]) != width for a in option.atoms)
        ):
            continue
        places = np.concatenate([atom[side].places for atom in option.atoms])
        for heads in (heads for heads in range(2, width + 1) if width % heads == 0):
            parts = [
                Columns(fused, part.reshape(-1)) for part in places.reshape(heads, count, -1).swapaxes(0, 1)
            ]
            pairs = zip(option.atoms, parts, strict=True)
            atoms = [(part, atom[1]) if side == 0 else (atom[0], part) for atom, part in pairs]
            found.append(Arrangement(atoms, option.rest))
    return found
