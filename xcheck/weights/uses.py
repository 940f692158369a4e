"""What a side does with each weight, read from the op at which the weight meets the data."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_

import numpy as np

from xcheck.engine.runs import Run
from xcheck.tape.data import Array, Node, Role, Shape, is_inexact
from xcheck.weights.elements import Places, indices, rearranged
from xcheck.weights.positions import Positions
from xcheck.weights.routes import Route, data_of, routes

_GATE_RANK = {gate: rank for order in ("ifgo", "rzn") for rank, gate in enumerate(order)}


@dataclass(eq=False)
class Use:
    """A weight, or a part of one, in one role."""

    uses: "Uses"
    name: str
    role: Role
    node: int
    tensor: int
    """The operand, or the weight itself if it is taken whole."""
    upstream: int = 0
    """A bit for each input and each kernel before it."""
    host: "Kernel | None" = None
    """The kernel to whose result this bias is added."""

    @cached_property
    def value(self) -> Array:
        return self.uses.graph.values[self.tensor][self.role.part]

    @cached_property
    def sources(self) -> list[str]:
        """The weights whose elements it holds: more than one if they are concatenated."""
        return self.uses.positions.carriers(self.tensor) or [self.name]

    def positions(self) -> Places | None:
        found = self.uses.positions.of(self.tensor)
        return (
            found if found is None or not self.role.part else rearranged(found, lambda x: x[self.role.part])
        )


@dataclass(eq=False)
class Kernel(Use):
    """The operand of a contraction, seen as (*spatial, in, out)."""

    bit: int = 0
    biases: list[Use] = field(default_factory=list)
    partner: "Kernel | None" = None
    """A kernel whose result is added to this one's, so that their biases can stand for each other."""

    @cached_property
    def shape(self) -> Shape:
        sizes = list(zip(self.role.axes, self.value.shape, strict=True))
        spatial = [size for axis, size in sizes if axis == "k" and size > 1]
        summed, kept = (math.prod(size for axis, size in sizes if axis in group) for group in ("i", "bo"))
        return (*spatial, summed, kept)

    @property
    def fan_in(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def gates(self) -> str:
        return self.uses.run.own[self.name].gates

    def canonical(self, operand: Array) -> Array:
        axes = self.role.axes
        if self.role.flipped:
            operand = np.flip(operand, tuple(at for at, axis in enumerate(axes) if axis == "k"))
        order = sorted(range(len(axes)), key=lambda at: "kibo".index(axes[at]))
        return operand.transpose(order).reshape(self.shape)

    def coordinates(self) -> tuple[Array, ...] | None:
        """Along each axis of the weight, where each of the (fan_in, width) elements lies."""
        shape, positions = self.uses.run.own[self.name].value.shape, self.positions()
        if positions is None or self.sources != [self.name]:
            return None
        flat = (
            self.canonical(indices(positions)).reshape(self.fan_in, -1)
            - self.uses.positions.starts[self.name]
        )
        return np.unravel_index(flat, shape) if flat.min() >= 0 else None

    @cached_property
    def columns(self) -> Array:
        """The columns in the stock order of gates, ifgo or rzn."""
        if not self.gates or (places := self.coordinates()) is None:
            return np.arange(self.width)
        shape = self.uses.run.own[self.name].value.shape
        axis = max(range(len(shape)), key=lambda at: len(np.unique(places[at][0])))
        ranks = np.array([_GATE_RANK[gate] for gate in self.gates])
        return np.argsort(ranks[places[axis][0] * len(self.gates) // shape[axis]], kind="stable")


class Uses:
    """A side's kernels and its other weights, each in order of first use."""

    def __init__(self, run: Run) -> None:
        self.run, self.graph, self.positions = run, run.graph, Positions(run)
        self.data = data_of(run.graph)
        self.kernels: list[Kernel] = []
        self.others: list[Use] = []
        self.kernels_at: dict[int, list[Kernel]] = defaultdict(list)
        self.upstream: dict[int, int] = defaultdict(int)
        inputs = sorted(self.graph.tape.inputs.items())
        self.upstream.update({tensor: 1 << at for at, (_, tensor) in enumerate(inputs)})
        self.input_bits = (1 << len(inputs)) - 1
        """The lowest bits stand for the inputs, alike on both sides."""
        self._known: dict[object, Use] = {}
        meetings = [at for at in self.graph.live if not self.data.isdisjoint(self.graph.nodes[at].inputs)]
        for at in meetings:
            self._note_kernels(at)
        self._contracted = {name for k in self.kernels for name in k.sources}
        for at in meetings:
            self._note_others(at)
        self._take_whole()

    def _operands(self, node: Node) -> list[int]:
        graph = self.graph
        return [at for at, t in enumerate(node.inputs) if t in graph.weighted and t not in self.data]

    def _note_kernels(self, at: int) -> None:
        node = self.graph.nodes[at]
        before = after = reduce(or_, (self.upstream[tensor] for tensor in node.inputs))
        operands = self._operands(node)
        units: dict[int, Kernel] = {}
        for role in node.roles:
            is_product = "i" not in role.axes and "k" not in role.axes
            if role.name != "kernel" or role.operand not in operands or is_product:
                continue
            if not (name := next(iter(self.positions.carriers(node.inputs[role.operand])), None)):
                continue  # A product of weights, which are paired one by one.
            tensor, role = self._with_all_gates(name, node.inputs[role.operand], role)
            key = self.positions.key(tensor), role.axes, str(role.part)
            if not isinstance(kernel := self._known.get(key), Kernel):
                kernel = Kernel(
                    self, name, role, at, tensor, before, bit=self.input_bits + 1 << len(self.kernels)
                )
                self._known[key] = kernel
                self.kernels.append(kernel)
                for earlier in (units[unit] for unit in role.after if unit in units):
                    kernel.upstream |= earlier.upstream | earlier.bit
                    if role.recurrent:
                        kernel.partner, earlier.partner = earlier, kernel
            units[role.unit] = kernel
            self.kernels_at[at].append(kernel)
            after |= kernel.bit
        if node.kind == "add":
            self._note_partners(node)
        self.upstream.update(dict.fromkeys(node.outputs, after))

    def _with_all_gates(self, name: str, tensor: int, role: Role) -> tuple[int, Role]:
        """A recurrent layer's kernel is taken whole, even where the code multiplies gate by gate."""
        weight, operand = self.run.own[name], self.graph.values[tensor]
        if not (weight.gates and operand.ndim == weight.value.ndim == 2 and operand.size < weight.value.size):
            return tensor, role
        if (places := Kernel(self, name, role, 0, tensor).coordinates()) is None:
            return tensor, role
        return self.graph.tape.weights[name], replace(role, axes="oi" if np.ptp(places[0][0]) else "io")

    def _note_partners(self, node: Node) -> None:
        summed = [self._host(tensor, sliced=True) for tensor in node.inputs if tensor in self.data]
        first, second = summed if len(summed) == 2 else (None, None)
        is_pair = first and second and first.name != second.name and first.width == second.width
        if first and second and is_pair and first.partner is second.partner is None:
            first.partner, second.partner = second, first

    def _host(self, tensor: int, *, sliced: bool = False) -> Kernel | None:
        """The kernel of whose result this tensor is a shifted or rearranged form."""
        graph = self.graph
        while (at := graph.producer.get(tensor)) is not None:
            # A result that goes two ways may get another bias on each, unless it is only cut up.
            readers = [graph.nodes[reader].kind for reader in graph.readers[tensor]]
            if len(readers) > 1 and not (sliced and set(readers) == {"move"}):
                return None
            if at in self.kernels_at:
                return self.kernels_at[at][0] if len(self.kernels_at[at]) == 1 else None
            node = graph.nodes[at]
            sources = [
                source for source in node.inputs if source in self.data and is_inexact(graph.values[source])
            ]
            is_kept = graph.viewed(tensor) is not None or (
                sliced and node.kind == "move" and len(sources) == 1
            )
            if not sources or not (is_kept or node.kind == "add"):
                return None
            tensor = max(sources)
        return None

    def _note_others(self, at: int) -> None:
        node = self.graph.nodes[at]
        for operand in self._operands(node):
            found = routes(self.run, node.inputs[operand])
            is_folded = any(route.is_scaled for route in found)
            for route, role in self._roles(at, operand, found):
                key = self.positions.key(route.entry), str(role.part)
                if key not in self._known:
                    self._known[key] = Use(
                        self, route.name, role, at, route.entry, self._before(at, operand, route)
                    )
                    self.others.append(self._known[key])
                # A loop's first turn may add a bias before its kernel has met any data. What is added
                # after a folded scale belongs to the norm, and not to the kernel.
                if role.name == "bias" and self._known[key].host is None and route.is_scaled == is_folded:
                    self._attach(self._known[key], at)

    def _before(self, at: int, operand: int, route: Route) -> int:
        """A scale that is folded into a kernel's rows acts before it; any other weight after it."""
        for kernel in (k for k in self.kernels_at.get(at, ()) if k.role.operand == operand):
            sizes = zip(kernel.role.axes[::-1], self.graph.values[route.entry].shape[::-1], strict=False)
            if route.name not in kernel.sources and {axis for axis, size in sizes if size > 1} == {"i"}:
                return kernel.upstream
        return max((self.upstream[tensor] for tensor in self.graph.nodes[at].outputs), default=0)

    def _roles(self, at: int, operand: int, found: list[Route]) -> Iterator[tuple[Route, Role]]:
        node = self.graph.nodes[at]
        stated = [role for role in node.roles if role.operand == operand and role.name != "kernel"]
        is_kernel = any(kernel.role.operand == operand for kernel in self.kernels_at.get(at, ()))
        for route in found:
            if route.name in self._contracted:
                yield from ((route, role) for role in stated if role.name == "table" or role.part)
            elif is_kernel:  # It is folded into the kernel, and so is no bias of it.
                self._contracted.add(route.name)
                yield route, Role(operand, route.role("mul"))
            elif stated:
                for role in stated:
                    yield route, replace(role, name=route.role("add")) if role.name == "bias" else role
            else:
                yield (
                    route,
                    Role(operand, route.role(node.kind, is_subtracted=(node.kind, operand) == ("sub", 1))),
                )

    def _attach(self, bias: Use, at: int) -> None:
        node = self.graph.nodes[at]
        fused = [k for k in self.kernels_at.get(at, ()) if k.role.unit == bias.role.unit]
        shifted = [t for t in node.inputs if t in self.data and node.kind == "add"]
        host = fused[0] if fused else self._host(shifted[0]) if shifted else None
        if host is None or host.width != bias.value.size:
            return
        # Two biases are a sum only if both are added to the same call of the kernel.
        since = range(host.biases[0].node + 1, at + 1) if host.biases else ()
        if not any(host in self.kernels_at.get(later, ()) for later in since):
            bias.host, bias.node = host, at
            host.biases.append(bias)

    def _take_whole(self) -> None:
        """A weight of which only a part is read, such as a table of positions, is paired whole.

        Pairing the parts would move whichever rows are read into place, and so hide a wrong offset.
        """
        hosted = {name for use in self.others if use.host for name in use.sources}
        by_name = defaultdict(list)
        for use in (use for use in self.others if use.host is None):
            for name in (name for name in use.sources if name not in hosted):
                by_name[name].append(use)
        self.others = [use for use in self.others if use.host]
        for name, (first, *rest) in by_name.items():
            is_split = all(use.value.size == first.value.size for use in rest)
            if rest and is_split and (1 + len(rest)) * first.value.size == self.run.own[name].value.size:
                self.others += [first, *rest]  # Layers that are stacked for a scan.
            else:
                whole = self.graph.tape.weights[name]
                self.others.append(replace(first, name=name, role=Role(0, first.role.name), tensor=whole))
        self.others.sort(key=lambda use: use.node)
