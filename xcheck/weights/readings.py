"""Other ways to read a side's kernels, for code that slices or joins them as the other side does not."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise
from operator import or_

import numpy as np

from xcheck.tape.data import Role
from xcheck.weights.uses import Kernel, Uses

_Reading = tuple[list[Kernel], list[Kernel]]
"""Kernels as they are used, and what they can be taken for."""


def reconciled(reference: Uses, port: Uses) -> tuple[list[Kernel], list[Kernel]]:
    """Each side's kernels, in the readings that make the two sides' shapes agree best."""
    sides = list(reference.kernels), list(port.kernels)
    balance = _sizes(sides[0])
    balance.subtract(_sizes(sides[1]))
    for kernels, sign in zip(sides, (1, -1), strict=True):
        for read in (_joined, _row_parts, _transposed) if any(balance.values()) else ():
            for old, new in list(read([k for k in kernels if balance[k.fan_in] * sign > 0])):
                after = Counter(balance)
                after.update({fan_in: sign * size for fan_in, size in _sizes(new).items()})
                after.subtract({fan_in: sign * size for fan_in, size in _sizes(old).items()})
                if sum(map(abs, after.values())) < sum(map(abs, balance.values())):
                    balance, at = after, kernels.index(old[0])
                    kernels[at:] = [*new, *(kernel for kernel in kernels[at:] if kernel not in old)]
    return sides


def _sizes(kernels: Sequence[Kernel]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for kernel in kernels:
        sizes[kernel.fan_in] += kernel.value.size
    return sizes


def _joined(kernels: Sequence[Kernel]) -> Iterator[_Reading]:
    """Slices of one weight whose products are summed: shards, or a convolution's taps."""
    slices = defaultdict(list)
    for kernel in kernels:
        slices[kernel.name].append(kernel)
    for name, parts in slices.items():
        first, uses = parts[0], parts[0].uses
        is_shared_out = len(parts) > 1 and sum(k.value.size for k in parts) == uses.run.own[name].value.size
        if not is_shared_out or (places := first.coordinates()) is None:
            continue
        axes = "".join("o" if np.ptp(p[0]) else "i" if np.ptp(p[:, 0]) else "k" for p in places)
        joined = replace(first, role=Role(0, "kernel", axes), tensor=uses.graph.tape.weights[name])
        joined.bit = reduce(or_, (part.bit for part in parts))
        joined.partner = next((part.partner for part in parts if part.partner), None)
        joined.biases = [bias for part in parts for bias in part.biases]
        if joined.width == first.width:
            yield parts, [joined]


def _row_parts(kernels: Sequence[Kernel]) -> Iterator[_Reading]:
    """One kernel on concatenated inputs is the sum of a kernel on each."""
    for kernel in (k for k in kernels if k.role.axes.count("i") == 1 and not k.role.part):
        graph, axis = kernel.uses.graph, kernel.role.axes.index("i")
        read = [
            graph.root(tensor) for tensor in graph.nodes[kernel.node].inputs if tensor in kernel.uses.data
        ]
        at = graph.producer.get(read[0])
        if at is None or graph.nodes[at].kind != "move":
            continue
        pieces = [t for t in graph.nodes[at].inputs if graph.values[t].dtype.kind == "f"]
        rows = [graph.values[t].size * kernel.shape[-2] / graph.values[read[0]].size for t in pieces]
        if len(rows) < 2 or sum(rows) != kernel.shape[-2] or any(count % 1 for count in rows):
            continue
        parts = []
        for index, (tensor, span) in enumerate(
            zip(pieces, pairwise([0, *accumulate(map(int, rows))]), strict=True)
        ):
            role = replace(kernel.role, part=(*[slice(None)] * axis, slice(*span)))
            # A recurrent state is still a constant on the first turn.
            upstream = kernel.uses.upstream[tensor] if tensor in graph.data else kernel.upstream | kernel.bit
            is_each = len(kernel.biases) == len(pieces)
            biases = kernel.biases[index : index + 1] if is_each else kernel.biases * (index == 0)
            parts.append(replace(kernel, role=role, upstream=upstream, biases=biases, partner=None))
        parts[0].partner, parts[1].partner = parts[1], parts[0]
        yield [kernel], parts


def _transposed(kernels: Sequence[Kernel]) -> Iterator[_Reading]:
    """(q Wk^T) x^T is q (x Wk)^T: a kernel may meet the other operand of a later product."""
    for kernel in kernels:
        axes = kernel.role.axes.translate(str.maketrans("io", "oi"))
        if "k" not in axes and "i" in axes:
            yield [kernel], [replace(kernel, role=replace(kernel.role, axes=axes), biases=[], partner=None)]
