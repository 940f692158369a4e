"""A tape as a graph: what each tensor depends on, and what reads it."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xcheck.tape.data import Array, Node, Tape, is_float, is_inexact


@dataclass(frozen=True)
class Cone:
    """The work that leads to some tensors."""

    nodes: tuple[int, ...]
    edge: tuple[int, ...]
    """The tensors at which the walk was told to stop."""


class Graph:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.nodes, self.values = tape, tape.nodes, tape.values
        self.weight_names = {tensor: name for name, tensor in tape.weights.items()}
        self.producer = {t: at for at, n in enumerate(tape.nodes) for t in n.outputs}
        self.data = set(tape.inputs.values())
        """Tensors that depend on an input."""
        self.weighted = set(self.weight_names)
        """Tensors that depend on a weight."""
        varying = {t for t in self.data if _is_continuous(tape.values[t])} | self.weighted
        for node in tape.nodes:
            for reached in (self.data, self.weighted, varying):
                if not reached.isdisjoint(node.inputs):
                    reached.update(node.outputs)
        self.signals = {t for t in self.data & varying if is_inexact(tape.values[t])}
        """The activations: floats that could take any value, unlike ids, masks and what is made of them."""
        self.ends = tuple(tape.outputs.values()) if tape.failure is None else self._loose_ends()
        self.live = self.cone(self.ends).nodes
        self.readers: dict[int, list[int]] = defaultdict(list)
        for at in self.live:
            for tensor in dict.fromkeys(self.nodes[at].inputs):
                self.readers[tensor].append(at)

    @cached_property
    def singles(self) -> set[int]:
        """Floats of 32 bits or fewer, but for scalar constants, and all that is computed from them."""
        made = set(self.producer) | self.data
        found = {
            t
            for t, x in enumerate(self.values)
            if is_inexact(x) and x.real.itemsize < 8 and (x.ndim or t in made)
        }
        return found.union(*(self.nodes[at].outputs for at in self.after(found, self.live)))

    def cone(self, tensors: Iterable[int], stops: Container[int] = (), through: Container[int] = ()) -> Cone:
        """Walk back from `tensors` to `stops`, passing those that are also in `through`."""
        pending, nodes, edge = list(tensors), set(), []
        seen = set(pending)
        while pending:
            tensor = pending.pop()
            if tensor in stops and tensor not in through:
                edge.append(tensor)
            elif (at := self.producer.get(tensor)) is not None and at not in nodes:
                nodes.add(at)
                fresh = [t for t in dict.fromkeys(self.nodes[at].inputs) if t not in seen]
                seen.update(fresh)
                pending += fresh
        return Cone(tuple(sorted(nodes)), tuple(sorted(edge)))

    def after(self, tensors: Iterable[int], among: Iterable[int]) -> list[int]:
        """The nodes of `among` that depend on `tensors`."""
        reached, nodes = set(tensors), []
        for at in among:
            if not reached.isdisjoint(self.nodes[at].inputs):
                reached.update(self.nodes[at].outputs)
                nodes.append(at)
        return nodes

    def reads(self, nodes: Iterable[int]) -> list[int]:
        """The tensors that these nodes take from outside."""
        chosen = [self.nodes[at] for at in nodes]
        made = {tensor for node in chosen for tensor in node.outputs}
        return list(dict.fromkeys(t for node in chosen for t in node.inputs if t not in made))

    def weights_of(self, nodes: Iterable[int]) -> list[str]:
        return [self.weight_names[tensor] for tensor in self.reads(nodes) if tensor in self.weight_names]

    def made_by(self, nodes: Iterable[int]) -> list[int]:
        return [t for at in nodes for t in self.nodes[at].outputs if t in self.signals]

    def viewed(self, tensor: int) -> int | None:
        """The tensor of which this one is only a rearrangement or a cast."""
        if (at := self.producer.get(tensor)) is None or self.nodes[at].kind not in ("move", "cast", "detach"):
            return None
        sources = [t for t in self.nodes[at].inputs if is_inexact(self.values[t])]
        is_whole = len(sources) == 1 and self.values[sources[0]].size == self.values[tensor].size
        return sources[0] if is_whole else None

    def root(self, tensor: int, stops: Container[int] = ()) -> int:
        while tensor not in stops and (source := self.viewed(tensor)) is not None:
            tensor = source
        return tensor

    def successors(self, tensor: int) -> Iterator[int]:
        """The first results of a chain of ops, for as long as each tensor has only one reader."""
        while len(readers := self.readers.get(tensor, [])) == 1 and tensor not in self.ends:
            tensor = self.nodes[readers[0]].outputs[0]
            yield tensor

    def shifted(self, at: int) -> list[int]:
        """A node's result, and what a bias then makes of it."""
        result = self.nodes[at].outputs[0]
        following = next((tensor for tensor in self.successors(result) if self.viewed(tensor) is None), None)
        if following is None or (node := self.nodes[self.producer[following]]).kind != "add":
            return [result]
        return [result, following] if len(self.data.intersection(node.inputs)) == 1 else [result]

    def computes(self, at: int) -> bool:
        """Whether the node does arithmetic on activations."""
        node = self.nodes[at]
        return node.kind not in ("move", "cast", "detach") and not self.signals.isdisjoint(node.outputs)

    def has_kernel(self, node: Node) -> bool:
        """Whether the node contracts data with something that is not data."""
        fixed = [node.inputs[r.operand] for r in node.roles if r.name in ("kernel", "table")]
        return not self.data.isdisjoint(node.inputs) and any(tensor not in self.data for tensor in fixed)

    def is_layer(self, at: int) -> bool:
        """Whether it contracts data with a weight, and not with a constant such as the class weights."""
        node = self.nodes[at]
        return self.has_kernel(node) and any(t in self.weighted and t not in self.data for t in node.inputs)

    def any_kernel(self, nodes: Iterable[int]) -> bool:
        return any(self.has_kernel(self.nodes[at]) for at in nodes)

    def random_nodes(self) -> list[Node]:
        return [self.nodes[at] for at in self.live if self.nodes[at].kind in ("random", "dropout")]

    def _loose_ends(self) -> tuple[int, ...]:
        """A run that raised has no outputs; what it computed and had not read yet stands in for them."""
        read = {tensor for node in self.nodes for tensor in node.inputs}
        return tuple(tensor for tensor in sorted(self.signals) if tensor not in read)


def _is_continuous(value: Array) -> bool:
    """A float input of zeros and one other value is taken for a mask."""
    if not is_float(value):
        return is_inexact(value)
    others = value[value != 0]
    return not others.size or not (np.all(others == others[0]) and (others[0] == 1 or others[0] <= -1e3))
