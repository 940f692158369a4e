"""A spec as sides: the native model of each framework, with the same weights in all."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from xcheck.case.data import ChannelLayout, Spec
from xcheck.errors import XcheckError
from xcheck.frameworks import require
from xcheck.ops.base import CHANNEL_AXIS
from xcheck.sides import Given, Opened
from xcheck.spec.plan import Layer
from xcheck.spec.program import Program, draw_weights, write
from xcheck.tape.data import Array
from xcheck.tape.protocol import Inputs
from xcheck.tape.training import Trainer
from xcheck.training.course import Course
from xcheck.weights.mapping import Move, Piece, WeightMap
from xcheck.workers.loading import executed
from xcheck.workers.pool import Pool
from xcheck.workers.proxy import Proxy, open_here


@dataclass(frozen=True)
class Built:
    side: Proxy
    inputs: Inputs
    weights: Mapping[str, Array]


class Builder:
    def __init__(self, spec: Spec, pool: Pool) -> None:
        self.spec, self._pool = spec, pool
        self._weights = draw_weights(spec.plan, spec.seed)

    def build(self, program: Program) -> Built:
        framework, filename = program.framework, file_of(program.framework)
        if framework == "numpy":
            side = open_here(framework, executed(filename, program.source).build)
        else:
            side = self._pool.worker((framework,), self.spec.device).open(
                framework, (filename, program.source)
            )
        known = self.spec.inputs if self.spec.inputs.keys() >= set(program.inputs) else self._values
        return Built(side, Inputs(tuple(known[x] for x in program.inputs)), program.place(self._weights))

    def trainer(self, program: Program) -> Trainer:
        """On a model of its own, since a trainer is stateful."""
        return self.build(program).side.trainer((file_of(program.framework), program.source))

    def formula(self, layer: Layer, inputs: tuple[Array, ...]) -> Array:
        slots = layer.op.slots(*(x.shape for x in inputs))
        with np.errstate(all="ignore"):
            return layer.op.apply(inputs, {slot: self._weights[f"{layer.name}.{slot}"] for slot in slots})

    @cached_property
    def _values(self) -> dict[str, Array]:
        """Every tensor by the formulas, for a program that does not compute all that it reads."""
        values = dict(self.spec.inputs)
        for layer in self.spec.plan.layers:
            values[layer.name] = self.formula(layer, tuple(values[x] for x in layer.inputs))
        return values

    def weight_map(self, reference: Program, port: Program) -> WeightMap:
        """Found by placing the elements' numbers as the weights themselves are placed. Zero is no element."""
        numbers, count = {}, 1
        for name, value in self._weights.items():
            numbers[name] = np.arange(count, count := count + value.size).reshape(value.shape)
        theirs, ours = reference.place(numbers), port.place(numbers)
        owner, place = np.full(count, -1, np.int32), np.zeros(count, np.int32)
        for at, held in enumerate(map(np.ravel, theirs.values())):
            owner[held], place[held] = at, np.arange(held.size)
        owner[0] = -1
        names, moves = list(theirs), []
        for name, held in zip(ours, map(np.ravel, ours.values()), strict=True):
            parts = {names[at]: np.flatnonzero(owner[held] == at) for at in np.unique(owner[held]) if at >= 0}
            pieces = [Piece(name, source, there, place[held[there]]) for source, there in parts.items()]
            moves.append(Move([name], list(parts), partial(list, pieces)))
        return WeightMap(moves, {name: value.shape for name, value in ours.items()})


def as_reference(spec: Spec, pool: Pool, reference: str) -> tuple[Opened, Given]:
    """The spec as the reference for a user's port."""
    program = write(spec.plan, reference, {}, for_port=True)
    if spec.plan.training and not program.trains:
        require(spec.plan.convention)
    if program.skipped:
        name, reason = next(iter(program.skipped.items()))
        raise XcheckError(f"{reference} cannot express layer {name}: {reason}")
    layout: ChannelLayout = "channels_first" if CHANNEL_AXIS[spec.plan.convention] == 1 else "channels_last"
    built = Builder(spec, pool).build(program)
    trainer = built.side.trainer((file_of(reference), program.source)) if program.trains else None
    opened = Opened(built.side, "the spec", layout, trainer, spec.precision)
    return opened, Given(built.inputs, built.weights, course_of(spec))


def course_of(spec: Spec) -> Course | None:
    training = spec.plan.training
    return spec.batches.course(training.setup.steps, spec.seed) if training and spec.batches else None


def file_of(framework: str) -> str:
    """The name under which a side's generated source appears in reports."""
    return f"<{framework}>"
