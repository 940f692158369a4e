"""ONNX's words for small steps, as calls of `xcheck_onnx.graph.Graph`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xcheck.ops.windows import PadMode, Pads
from xcheck.spec.code import call, quote, unless
from xcheck.spec.draft import Draft, Placing, Writer
from xcheck.spec.images import gathered_pad
from xcheck.tape.data import Array, Shape

_TEMPLATE = """\
from xcheck_onnx.graph import Graph


def forward(g, $parameters):
    $body
    return $outputs


def build():
    g = Graph()
    return g.model(forward(g, $inputs))
"""


def weight(d: Draft, slot: str, arrange: Callable[[Array], Array] = lambda value: value) -> str | None:
    """An initializer that holds a slot, if the formula has it."""
    return initializer(d, slot, lambda slots: arrange(slots[slot])) if d.has(slot) else None


def initializer(d: Draft, name: str, placing: Placing) -> str:
    if d.brief:
        return name
    slots = d.op.slots(*(value.shape for value in d.values))
    shape = placing({key: np.broadcast_to(np.int8(0), slot.shape) for key, slot in slots.items()}).shape
    d.placings[f"{d.name}.{name}"] = placing
    return call("g.weight", quote(f"{d.name}.{name}"), shape)


def present(*operands: str | None) -> list[str]:
    return [operand for operand in operands if operand]


def flat(pads: Pads) -> list[int]:
    return [before for before, _ in pads] + [after for _, after in pads]


class OnnxWriter(Writer):
    title = "ONNX"
    channel_axis = 1
    template = _TEMPLATE

    def function(self, name: str, *operands: Any) -> str:
        return call(f"g.{name.capitalize()}", *operands)

    def permute(self, x: str, order: Shape) -> str:
        return call("g.Transpose", x, perm=list(order))

    def mean(self, x: str, axes: Shape) -> str:
        return call("g.ReduceMean", x, list(axes))

    def constant(self, values: list[Any]) -> str:
        return call("g.constant", values)

    def take(self, x: str, indices: list[int], axis: int) -> str:
        return call("g.Gather", x, indices, axis=axis)

    def pad(self, d: Draft, x: str, shape: Shape, pads: Pads, mode: PadMode, value: float) -> str:
        if mode == "symmetric":
            return gathered_pad(d, x, shape, pads, mode)
        return call("g.Pad", x, flat(pads), *[float(value)] * bool(value), mode=unless(mode, "constant"))

    def variable(self, d: Draft, name: str, shape: Shape, trainable: bool) -> str:
        return call("g.weight", quote(name), shape)

    def variable_name(self, d: Draft, slot: str) -> str:
        return f"{d.name}.{slot}"
