"""A spec's NumPy formulas as a side, with one node for each layer."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from xcheck import ops
from xcheck.errors import XcheckError
from xcheck.ops.base import Op, Slot
from xcheck.ops.conv import Convolution
from xcheck.ops.recurrent import Recurrent
from xcheck.tape.data import Array, Kind, Node, Role, Shape, Tape, Weight
from xcheck.tape.frames import failure_of
from xcheck.tape.live import Mode, Recording, Replayer
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import About, Inputs

_KINDS: dict[type[Op], Kind] = {
    ops.Dense: "matmul",
    ops.Conv: "conv",
    ops.ConvTranspose: "conv",
    ops.Pool: "pool",
    ops.GlobalPool: "pool",
    ops.Resize: "resize",
    ops.Norm: "norm",
    ops.Softmax: "softmax",
    ops.Attention: "attention",
    ops.LSTM: "rnn",
    ops.GRU: "rnn",
    ops.Pad: "pad",
    **dict.fromkeys((ops.Embedding, ops.Flatten, ops.Reshape, ops.Transpose, ops.Concat), "move"),
}
_UNITS = {"key": 1, "value": 2, "out": 3, "recurrent": 1}


@dataclass(frozen=True)
class _Layer:
    name: str
    op: Op
    inputs: tuple[int, ...]
    slots: Mapping[str, Slot]
    line: str

    def step(self, operands: Sequence[Array], mode: Mode) -> list[Array]:
        count = len(self.inputs)
        return [self.op.apply(tuple(operands[:count]), dict(zip(self.slots, operands[count:], strict=True)))]


class Formulas:
    """The model that a spec's NumPy source builds. A tensor is its position among inputs, then layers."""

    def __init__(self) -> None:
        self.inputs: list[Shape] = []
        self.layers: list[_Layer] = []
        self.outputs: tuple[int, ...] = ()
        self._shapes: list[Shape] = []

    def input(self, name: str, dtype: str, shape: Shape) -> int:
        self.inputs.append(shape)
        self._shapes.append(shape)
        return len(self._shapes) - 1

    def apply(self, name: str, op: Op, *inputs: int) -> int:
        shapes, caller = [self._shapes[tensor] for tensor in inputs], sys._getframe(1)
        line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        self.layers.append(_Layer(name, op, inputs, op.slots(*shapes), line))
        self._shapes.append(op.shape(*shapes))
        return len(self._shapes) - 1

    def model(self, outputs: tuple[int, ...]) -> "Formulas":
        self.outputs = outputs
        return self


class FormulaSide(Replayer):
    def __init__(self, model: Formulas) -> None:
        self._model = model
        self.recording = Recording()

    def about(self) -> About:
        return About("numpy", np.__version__, gradients=False, input_shapes=tuple(self._model.inputs))

    def use(self, precision: Precision) -> None:
        if precision.mode not in ("own", "shipped", "float32"):
            raise XcheckError("NumPy has no precision modes")

    def weights(self) -> dict[str, Weight]:
        return {
            f"{layer.name}.{name}": Weight(
                np.broadcast_to(np.float32(slot.mean), slot.shape),
                slot.trainable,
                slot.trainable,
                layer.op.GATES if isinstance(layer.op, Recurrent) else "",
            )
            for layer in self._model.layers
            for name, slot in layer.slots.items()
        }

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        recording = Recording()
        self._evaluate(recording, inputs, weights)
        return {name: recording.values[tensor] for name, tensor in recording.outputs.items()}

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        self.recording = Recording()
        try:
            self._evaluate(self.recording, inputs, weights)
        except (ValueError, IndexError) as error:
            self.recording.failure = failure_of(error)
        return self.recording.tape()

    def _evaluate(self, recording: Recording, inputs: Inputs, weights: Mapping[str, Array]) -> None:
        tensors = [recording.tensor(np.array(array)) for array in inputs.args]
        recording.inputs = {str(at): tensor for at, tensor in enumerate(tensors)}
        for name, own in self.weights().items():
            recording.weights[name] = recording.tensor(np.asarray(weights.get(name, own.value), np.float32))
        for layer in self._model.layers:
            slots = (recording.weights[f"{layer.name}.{slot}"] for slot in layer.slots)
            operands = (*(tensors[at] for at in layer.inputs), *slots)
            with np.errstate(all="ignore"):
                (result,) = layer.step([recording.values[tensor] for tensor in operands], Mode(False, False))
            tensors.append(recording.tensor(result))
            recording.add(_node(layer, operands, tensors[-1]), layer.step)
        recording.outputs = {str(at): tensors[output] for at, output in enumerate(self._model.outputs)}

    def export(self, weights: Mapping[str, Array], path: Path) -> NoReturn:
        raise XcheckError("the NumPy formulas have no checkpoint to export")

    def native(self, value: Array, narrow: str | None, mode: Mode) -> Array:
        return value

    def array(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def replaying(self, mode: Mode) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")


def _node(layer: _Layer, operands: tuple[int, ...], output: int) -> Node:
    roles = (_role(layer.op, slot, at) for at, slot in enumerate(layer.slots, start=len(layer.inputs)))
    return Node(
        type(layer.op).__name__,
        _kind(layer.op),
        operands,
        (output,),
        asdict(layer.op),
        tuple(filter(None, roles)),
        layer.name,
        (layer.line,),
        layer.line,
        complete=True,
    )


def _kind(op: Op) -> Kind:
    if isinstance(op, ops.Combine):
        return "add" if op.how == "add" else "mul"
    if isinstance(op, ops.Dropout):
        return "mul" if op.active else "move"
    return _KINDS.get(type(op), "other")


def _role(op: Op, slot: str, operand: int) -> Role | None:
    part, _, name = slot.rpartition("_")
    unit = _UNITS.get(part, 0)
    match name:
        case "kernel":
            axes = "k" * len(op.kernel) + "io" if isinstance(op, Convolution) else "io"
            after = {"out": (0, 1, 2), "recurrent": (0,)}.get(part, ())
            flipped, recurrent = isinstance(op, ops.ConvTranspose), part == "recurrent"
            return Role(operand, "kernel", axes, flipped, unit=unit, after=after, recurrent=recurrent)
        case "table" | "bias" | "scale" | "mean" | "variance":
            return Role(operand, name, unit=unit)
    return None
