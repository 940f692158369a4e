"""A spec as sides: the native model of each framework, with the same weights in all."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from xcheck.case.data import ChannelLayout, Spec
from xcheck.errors import XcheckError
from xcheck.frameworks import adapters, is_installed
from xcheck.ops.base import CHANNEL_AXIS
from xcheck.spec.plan import Plan
from xcheck.spec.program import Program, draw_weights, write
from xcheck.tape.data import Array
from xcheck.tape.protocol import Inputs, Side
from xcheck.weights.mapping import Move, Piece, WeightMap
from xcheck.workers.pool import Pool
from xcheck.workers.proxy import open_here
from xcheck.workers.scopes import executed


@dataclass(frozen=True)
class Built:
    side: Side
    program: Program
    inputs: Inputs
    weights: Mapping[str, Array]


class Builder:
    def __init__(self, spec: Spec, pool: Pool) -> None:
        self.spec, self._pool = spec, pool
        self.weights = draw_weights(spec.plan, spec.seed)

    def build(self, framework: str, program: Program) -> Built:
        filename = file_of(framework)
        if framework == "numpy":
            side = open_here(framework, executed(filename, program.source).build)
        else:
            side = self._pool.worker((framework,)).open(framework, (filename, program.source))
        given = [
            *(self.spec.inputs[name] for name in self.spec.plan.inputs),
            *map(self.value, program.skipped),
        ]
        return Built(side, program, Inputs(tuple(given)), program.place(self.weights))

    def value(self, name: str) -> Array:
        """A layer's output by the formulas, for a framework that cannot compute it."""
        values = dict(self.spec.inputs)
        for layer in self.spec.plan.layers:
            if name not in values:
                values[layer.name] = self.formula(layer.name, tuple(values[x] for x in layer.inputs))
        return values[name]

    def formula(self, name: str, inputs: tuple[Array, ...]) -> Array:
        layer = next(layer for layer in self.spec.plan.layers if layer.name == name)
        slots = layer.op.slots(*(x.shape for x in inputs))
        with np.errstate(all="ignore"):
            return layer.op.apply(inputs, {slot: self.weights[f"{name}.{slot}"] for slot in slots})

    def weight_map(self, reference: Program, port: Program) -> WeightMap:
        """Found by placing the elements' numbers as the weights themselves are placed."""
        starts = np.cumsum([1, *(value.size for value in self.weights.values())])
        numbers = {
            name: np.arange(start, start + value.size).reshape(value.shape)
            for (name, value), start in zip(self.weights.items(), starts, strict=False)
        }
        theirs, ours = reference.place(numbers), port.place(numbers)
        owner, place = np.full(starts[-1], -1, np.int32), np.zeros(starts[-1], np.int32)
        for at, held in enumerate(
            value.reshape(-1).astype(np.int64, copy=False) for value in theirs.values()
        ):
            owner[held], place[held] = at, np.arange(held.size)
        owner[0] = -1
        names, moves = list(theirs), []
        for name, value in ours.items():
            held = value.reshape(-1).astype(np.int64, copy=False)
            parts = {names[at]: np.flatnonzero(owner[held] == at) for at in np.unique(owner[held]) if at >= 0}
            pieces = [Piece(name, source, there, place[held[there]]) for source, there in parts.items()]
            moves.append(Move([name], list(parts), partial(list, pieces)))
        return WeightMap(moves, {name: value.shape for name, value in ours.items()})


def open_reference(spec: Spec, pool: Pool, reference: str) -> tuple[Built, ChannelLayout]:
    """The spec as the reference for a user's port."""
    program = write(spec.plan, reference, {}, every_layer=False)
    if program.skipped:
        name, reason = next(iter(program.skipped.items()))
        raise XcheckError(f"{reference} cannot express layer {name}: {reason}")
    layout: ChannelLayout = "channels_first" if CHANNEL_AXIS[spec.plan.convention] == 1 else "channels_last"
    return Builder(spec, pool).build(reference, program), layout


def file_of(framework: str) -> str:
    """The name under which a side's generated source appears in reports."""
    return f"<{framework}>"
