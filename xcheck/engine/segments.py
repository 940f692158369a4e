"""Cutting both tapes at the links."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from xcheck.engine.graph import Graph
from xcheck.engine.links import Link

_LINEAR = frozenset({"move", "cast", "detach", "pad", "add", "sub", "neg", "sum", "resize", "dropout"})
_BILINEAR = frozenset({"mul", "div", "matmul", "conv"})
_MOST_EXTENSIONS = 32


@dataclass(frozen=True, eq=False)
class Segment:
    """The work that leads from some shared tensors to another."""

    output: Link
    inputs: tuple[Link, ...]
    reference: tuple[int, ...]
    port: tuple[int, ...]
    is_closed: bool
    """Both sides read the same inputs."""
    dropped: frozenset[Link]
    """The links that lie inside it."""

    @property
    def nodes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.reference, self.port

    @property
    def ends(self) -> tuple[int, int]:
        return self.output.reference, self.output.port


@dataclass(frozen=True)
class _Stops:
    links: dict[int, list[Link]]
    applies: Callable[[Link], bool]

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, int) and any(map(self.applies, self.links.get(tensor, ())))


class Cutter:
    """`links` are in the order in which they were found."""

    def __init__(self, reference: Graph, port: Graph, links: Sequence[Link]) -> None:
        self.reference, self.port, self.links = reference, port, links
        self._order = {link: at for at, link in enumerate(links)}
        self._by_reference: dict[int, list[Link]] = defaultdict(list)
        self._by_port: dict[int, list[Link]] = defaultdict(list)
        for link in (link for link in links if link.reference in reference.signals):
            self._by_reference[link.reference].append(link)
            self._by_port[link.port].append(link)

    def cut(self, output: Link, dropped: Collection[Link] = ()) -> Segment:
        """Where one side reads a link that the other computes for itself, both go further back."""
        first, spare = self._cut(output, frozenset(dropped))
        segment = first
        for _ in range(0 if output.how == "forced" else _MOST_EXTENSIONS):
            # One side may read a tensor itself where the other reads only what is made of it.
            derived = [
                link for link in segment.inputs if spare and self._is_made_of(link, spare, segment.dropped)
            ]
            latest = max([*spare, *derived], key=lambda link: (link.how == "forced", link.port), default=None)
            if latest is None or latest.how in ("input", "declared"):
                break
            segment, spare = self._cut(output, segment.dropped | {latest})
        return segment if segment.is_closed else first

    def _is_made_of(self, link: Link, sources: Collection[Link], dropped: frozenset[Link]) -> bool:
        if link.how != "matched":
            return False
        made, _ = self._cut(link, dropped)
        has_kernel = self.reference.any_kernel(made.reference)
        return not has_kernel and any(source in made.inputs for source in sources)

    def segments(self) -> list[Segment]:
        """In the port's order, without cuts inside formulas or after mere rearrangements.

        The tensors inside a formula depend on each other, so they cannot be probed one by one.
        """
        links = sorted((link for link in self._order if link.how != "input"), key=self._position)
        bits = {link: 1 << at for link, at in self._order.items()}
        free = dict(bits)  # Each link, and those that it comes from without passing a kernel.
        inner: set[Link] = set()
        for link in links:
            segment = self.cut(link, inner)
            while segment.is_closed and (latest := self._dependent(segment.inputs, free, bits)):
                inner.add(latest)
                segment = self.cut(link, inner)
            nodes = [(self.reference, at) for at in segment.reference] + [
                (self.port, at) for at in segment.port
            ]
            if link.how == "matched" and not any(graph.computes(at) for graph, at in nodes):
                inner.add(link)
            if not any(graph.has_kernel(graph.nodes[at]) for graph, at in nodes):
                free[link] |= reduce(or_, (free[source] for source in segment.inputs), 0)
        found = {link: self.cut(link, inner) for link in links if link not in inner}
        needed = {link for link in found if link.how == "declared"}
        is_open = not needed  # The port raised, and has no outputs.
        for link in reversed(found):
            if is_open or link in needed or link.how == "forced":
                needed |= {link, *found[link].inputs}
        return [segment for link, segment in found.items() if link in needed]

    def _dependent(self, inputs: Sequence[Link], free: dict[Link, int], bits: dict[Link, int]) -> Link | None:
        """The latest input that shares a source with another, with no kernel on the way."""
        made = (link for link in inputs if link.how in ("matched", "forced") and free[link] != bits[link])
        related = [a for a in made if any(free[a] & free[b] for b in inputs if b is not a)]
        return max(related, key=self._position, default=None)

    def _position(self, link: Link) -> tuple[int, int]:
        return link.port, self._order.get(link, 0)

    def _cut(self, output: Link, dropped: frozenset[Link]) -> tuple[Segment, list[Link]]:
        turn = self._order.get(output, len(self._order))

        def applies(link: Link) -> bool:
            is_timed = link.how == "forced" or link.port == output.port or link.reference == output.reference
            return link not in dropped and (self._order[link] < turn or not is_timed)

        theirs = self.reference.cone([output.reference], _Stops(self._by_reference, applies))
        ours = self.port.cone([output.port], _Stops(self._by_port, applies))
        inputs: list[Link] = []
        for tensor in reversed(theirs.edge):
            taken = {link.port for link in inputs}
            options = [k for k in self._by_reference[tensor] if applies(k) and k.port in ours.edge]
            inputs += [link for link in options if link.port not in taken][-1:]
        spare = [
            *(
                self._last(self._by_reference[t], applies)
                for t in set(theirs.edge) - {k.reference for k in inputs}
            ),
            *(self._last(self._by_port[t], applies) for t in set(ours.edge) - {k.port for k in inputs}),
        ]
        ordered = tuple(sorted([*inputs, *spare], key=lambda link: link.reference))
        return Segment(output, ordered, theirs.nodes, ours.nodes, not spare, dropped), spare

    @staticmethod
    def _last(links: list[Link], applies: Callable[[Link], bool]) -> Link:
        return [link for link in links if applies(link)][-1]


def is_affine(graph: Graph, nodes: Sequence[int]) -> bool:
    """Whether one generic input shows all that these nodes do."""
    for node in (graph.nodes[at] for at in nodes if graph.computes(at)):
        varying = [at for at, tensor in enumerate(node.inputs) if tensor in graph.signals]
        is_scaling = node.kind in _BILINEAR and len(varying) == 1 and (node.kind != "div" or varying == [0])
        if node.kind not in _LINEAR and not is_scaling:
            return False
    return True


def has_attention(graph: Graph, nodes: Sequence[int]) -> bool:
    chosen = (graph.nodes[at] for at in nodes if graph.computes(at))
    return any(n.kind == "attention" or (n.kind == "matmul" and not graph.has_kernel(n)) for n in chosen)


def has_scores(graph: Graph, nodes: Sequence[int]) -> bool:
    """Whether a softmax may be among these nodes, in any spelling."""
    chosen = [graph.nodes[at] for at in nodes if graph.computes(at)]
    is_plain = any(n.kind in ("softmax", "opaque") or "exp" in n.op.lower() for n in chosen)
    return is_plain or has_attention(graph, nodes)
