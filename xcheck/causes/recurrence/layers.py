"""Finding a side's recurrent layers in its tape.

A loop that is written out is cut into many regions, none of which shows the whole cell. So each layer is
fitted as a whole, to what it read and computed in the recorded run.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from weakref import WeakKeyDictionary

import numpy as np

from xcheck.causes.recurrence.cells import RECORDED, Weights, conventions
from xcheck.causes.surgery import activations, is_close
from xcheck.tape.data import Array
from xcheck.weights.uses import Kernel, Uses

_GATE_COUNTS = (3, 4)


@dataclass(frozen=True, eq=False)
class Layer:
    """One direction of one layer."""

    weights: Weights
    readings: list[Array]
    """What its input may be, as (batch, time, features) in the order in which it is read."""
    states: Array
    """As (batch, time, units), perhaps without the last step."""
    step: tuple[int, ...]
    """The ops of one step, or the fused op."""


_known: WeakKeyDictionary[Uses, list[Layer]] = WeakKeyDictionary()


def layers_of(uses: Uses) -> list[Layer]:
    if uses not in _known:
        _known[uses] = list(_Finder(uses).layers())
    return _known[uses]


class _Finder:
    def __init__(self, uses: Uses) -> None:
        self.uses, self.graph = uses, uses.graph
        parts: dict[tuple[Kernel, object], list[int]] = defaultdict(list)
        for at, kernels in uses.kernels_at.items():
            node = self.graph.nodes[at]
            fixed = [node.inputs[r.operand] for r in node.roles if r.name == "kernel"]
            part = tuple(
                uses.positions.key(t) for t in fixed if t not in self.graph.data and node.kind == "matmul"
            )
            for kernel in kernels:
                parts[kernel, part].append(at)
        self.nodes: dict[Kernel, list[int]] = {}
        """One op a step. Of a kernel that is used gate by gate, those of the gate that comes first."""
        for (kernel, _), nodes in sorted(parts.items(), key=lambda item: item[1][-1]):
            self.nodes.setdefault(kernel, nodes)

    def layers(self) -> Iterator[Layer]:
        looped = [kernel for kernel in self.nodes if not kernel.role.recurrent and self._is_looped(kernel)]
        stock = [kernel for kernel in self.nodes if kernel.role.recurrent]
        for at in dict.fromkeys(kernel.node for kernel in stock):
            yield from self._fused(at)
        stops = {
            self._operand(at) for at, own in self.uses.kernels_at.items() if own and own[0] not in looped
        }
        while looped:
            cone = self.graph.cone([self._operand(self.nodes[looped[0]][-1])], stops).nodes
            kernels = list(dict.fromkeys(k for at in cone for k in self.uses.kernels_at.get(at, ())))
            recurrent = [k for k in looped if k in kernels]
            yield from self._written([k for k in kernels if k not in looped], recurrent, cone)
            looped = [k for k in looped[1:] if k not in recurrent]

    def _is_looped(self, kernel: Kernel) -> bool:
        """Whether its second use reads the result of its first."""
        if len(nodes := self.nodes[kernel]) < 2 or len(kernel.shape) != 2:
            return False
        first = self.graph.nodes[nodes[0]]
        return first.kind != "rnn" and nodes[1] in self.graph.after(
            first.outputs, range(nodes[0], nodes[1] + 1)
        )

    def _operand(self, at: int) -> int:
        node = self.graph.nodes[at]
        contracted = [node.inputs[role.operand] for role in node.roles if role.name == "kernel"]
        return next(t for t in (*contracted, *node.inputs) if t in self.uses.data)

    def _stacked(self, tensors: Sequence[int]) -> Array | None:
        """One tensor for each step, as (batch, time, features)."""
        values = [self.graph.values[tensor] for tensor in tensors]
        if len({value.shape for value in values}) != 1 or not values[0].ndim:
            return None
        return np.stack([value.reshape(-1, value.shape[-1]) for value in values], axis=1).astype(np.float64)

    def _fused(self, at: int) -> Iterator[Layer]:
        """The layers inside a stack are not recorded, so the formulas that give its output supply them."""
        graph, node = self.graph, self.graph.nodes[at]
        pairs = [(k.partner, k) for k in self.uses.kernels_at[at] if k.role.recurrent and k.partner]
        cells = [w for first, second in pairs for w in _weights([first], [second], [])]
        if not pairs or len(cells) != len(pairs):
            return
        if (value := graph.values[node.inputs[0]]).ndim < 3:
            calls = [graph.nodes[n] for n in self.nodes[pairs[0][1]]]
            x, states = (
                self._stacked([n.inputs[0] for n in calls]),
                self._stacked([n.outputs[0] for n in calls]),
            )
            if x is not None and states is not None:
                yield Layer(cells[0], [x], states, (at,))
            return
        is_both = node.args.get("bidirectional") or node.args.get("direction") == "bidirectional"
        senses = (1, -1) if is_both else (-1,) if node.args.get("direction") == "reverse" else (1,)
        wanted = np.sort(graph.values[node.outputs[0]], axis=None)
        stock = [
            c
            for c in conventions(cells[0].gates, reordered=False)
            if c.update_keeps and not c.forget_bias and c.recurrent_bias == "kept"
        ]
        for convention, start in product(stock, (value, value.swapaxes(0, 1))):
            found, x = [], start.astype(np.float64)
            for depth in range(0, len(cells), len(senses)):
                for weights, sense in zip(cells[depth:], senses, strict=False):
                    if x.shape[-1] != len(weights.kernel):
                        return
                    found.append(
                        Layer(weights, [x[:, ::sense]], convention.states(weights, x[:, ::sense]), (at,))
                    )
                x = np.concatenate(
                    [layer.states[:, ::s] for layer, s in zip(found[depth:], senses, strict=False)], axis=-1
                )
            if is_close(wanted, np.sort(x, axis=None), within=RECORDED):
                yield from found
                return

    def _written(
        self, reading: list[Kernel], recurrent: list[Kernel], cone: Sequence[int]
    ) -> Iterator[Layer]:
        if not recurrent:
            return
        graph = self.graph
        # The kernel that is used first reads the state itself, and not what a reset gate left of it.
        calls = self.nodes[max(recurrent, key=lambda kernel: -self.nodes[kernel][-1])]
        operands = [self._operand(at) for at in calls]
        if (states := self._stacked(operands)) is None:
            return
        after = graph.producer.get(graph.root(operands[-2]), -1)
        step = tuple(at for at in cone if at > after and activations(graph, at))
        loose = [u.value for u in self.uses.others if u.role.name == "bias" and not u.host and u.node in cone]
        if reading:
            for weights in _weights(reading, recurrent, loose):
                yield Layer(
                    weights,
                    self._readings(reading[0], len(states)),
                    states[:, int(not states[:, 0].any()) :],
                    step,
                )
            return
        # One kernel reads the input and the state, side by side.
        total, width = sum(kernel.width for kernel in recurrent), states.shape[-1]
        for units in (
            total // count for count in _GATE_COUNTS if total % count == 0 and total < count * width
        ):
            for x, h in ((slice(0, -units), slice(-units, None)), (slice(units, None), slice(0, units))):
                if not states[:, 0, h].any() and (joint := _joined(recurrent)) is not None:
                    kernel, bias = (array.reshape(*array.shape[:-1], -1, units) for array in joint)
                    weights = Weights(kernel[x], kernel[h], bias, np.zeros_like(bias))
                    yield Layer(weights, [states[..., x]], states[:, 1:, h], step)

    def _readings(self, kernel: Kernel, batch: int) -> list[Array]:
        x = self._stacked([self._operand(at) for at in self.nodes[kernel]])
        if x is None or x.shape[-1] != kernel.fan_in or len(x) % batch:
            return []
        if x.shape[1] > 1:
            return [x] if len(x) == batch else []
        # All steps were projected at once.
        orders = x.reshape(batch, -1, x.shape[-1]), x.reshape(-1, batch, x.shape[-1]).swapaxes(0, 1)
        return [order[:, ::sense] for order in orders for sense in (1, -1)]


def _joined(kernels: Sequence[Kernel]) -> tuple[Array, Array] | None:
    """The kernels and their biases side by side. A stock layer's gates come in the stock order."""
    if len({kernel.shape[:-1] for kernel in kernels}) != 1 or len(kernels[0].shape) != 2:
        return None
    matrices = [k.canonical(k.value)[:, k.columns] for k in kernels]
    biases = [sum((b.value.ravel()[k.columns] for b in k.biases), np.zeros(k.width)) for k in kernels]
    return np.concatenate(matrices, axis=1, dtype=np.float64), np.concatenate(biases)


def _weights(
    reading: Sequence[Kernel], recurrent: Sequence[Kernel], loose: Sequence[Array]
) -> Iterator[Weights]:
    """Nothing if these are no LSTM's or GRU's. `loose` biases are added after the gates were split."""
    first, second = _joined(reading), _joined(recurrent)
    if first is None or second is None or len(first[1]) != len(second[1]):
        return
    units, total = second[0].shape
    if total not in (count * units for count in _GATE_COUNTS):
        return
    bias, recurrent_bias = first[1], second[1]
    if sum(value.size for value in loose) == total:
        extra = np.concatenate([value.ravel() for value in loose])
        bias, recurrent_bias = (bias, recurrent_bias + extra) if bias.any() else (extra, recurrent_bias)
    arrays = first[0], second[0], bias, recurrent_bias
    yield Weights(*(array.reshape(*array.shape[:-1], -1, units) for array in arrays))
