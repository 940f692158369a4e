"""An ONNX model as a side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import ModelProto, ValueInfoProto, external_data_helper, helper, numpy_helper

from xcheck.errors import XcheckError
from xcheck.precision.halves import rounded
from xcheck.tape.data import Array, Tape, Weight
from xcheck.tape.live import Mode, Recording, Replayer
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import EXPORT_MARK, About, Exported, Inputs, Replay, Replayed
from xcheck.tape.trees import leaves
from xcheck_onnx.model import Model, narrow_dtype, widened
from xcheck_onnx.nodes import attributes
from xcheck_onnx.precision import in_float32, own_mode, round_ops
from xcheck_onnx.recorder import Recorder
from xcheck_onnx.sessions import run_model

_ONE_FILE = 2**30  # Protocol buffers end at twice this.
_INLINE = 256  # Smaller tensors may be shapes, which ONNX Runtime wants in the model's own file.


class OnnxSide(Replayer):
    def __init__(self, model: Model) -> None:
        self._own = model
        self.recording = Recording()
        self.use(Precision())

    def use(self, precision: Precision) -> None:
        self._precision, is_own = precision, precision.mode in ("own", "shipped")
        self._is_emulated = not is_own and precision.mode != "float32"
        self._model = self._own if is_own else in_float32(self._own)
        self._graph = self._model.bare.graph

    def about(self) -> About:
        mode = self._precision.mode
        return About(
            "onnx",
            f"{onnx.__version__} (onnxruntime {ort.__version__})",
            gradients=False,
            training=self._is_training(),
            channels_first=self._model.channels_first(),
            input_shapes=tuple(
                tuple(
                    dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim
                )
                for value in self._graph.input
            ),
            precision=own_mode(self._own) if mode in ("own", "shipped") else mode,
            emulated=self._is_emulated,
        )

    def weights(self) -> dict[str, Weight]:
        return self._model.weights()

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        if self._is_emulated:
            return self._run_by_recording(inputs, weights)
        feeds = dict(self._match(inputs).values())
        results = leaves(self._named(run_model(self._model.bare, self._model.tensors_with(weights), feeds)))
        return {name: widened(value) for name, value in results.items() if isinstance(value, np.ndarray)}

    def _run_by_recording(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        last = self.recording
        try:
            tape = self.record(inputs, weights)
        finally:
            self.recording = last
        if tape.failure:
            raise XcheckError(tape.failure.message)
        return {name: tape.values[tensor] for name, tensor in tape.outputs.items()}

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        matched = self._match(inputs)
        recorder = Recorder(self._model.bare, self._model.tensors_with(weights), dict(matched.values()))
        self._recorder = recorder
        self.recording = recording = recorder.recording
        recording.inputs = {key: recorder.numbers(name)[0] for key, (name, _) in matched.items()}
        recording.weights = {name: recorder.numbers(name)[0] for name in self.weights()}
        recorder.record()
        if recording.failure is None:
            recording.outputs = leaves(self._named([recorder.result(v.name) for v in self._graph.output]))
        if self._is_emulated:
            self._emulate()
        return recording.tape()

    def _emulate(self) -> None:
        recording = self.recording
        round_ops(recording, self._precision)
        made = tuple(tensor for node in recording.nodes for tensor in node.outputs)
        [result] = self.replay([Replay(tuple(range(len(recording.nodes))), {}, made)])
        if result.error:
            raise XcheckError(f"{self._precision.mode} cannot be emulated for this model: {result.error}")
        for tensor, value in zip(made, result.values, strict=True):
            recording.values[tensor] = value

    def _replay(self, replay: Replay, mode: Mode) -> Replayed:
        if replay.optimised and not self._is_emulated:
            return Replayed((widened(self._recorder.optimised(replay.outputs[0])),))
        return super()._replay(replay, mode)

    def export(self, weights: Mapping[str, Array], path: Path) -> Exported:
        model, tensors = ModelProto(), self._own.tensors_with(weights)
        model.CopyFrom(self._own.bare)
        model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in tensors.items())
        properties = {entry.key: entry.value for entry in model.metadata_props}
        helper.set_model_props(model, properties | {"xcheck": EXPORT_MARK})
        is_large, data = sum(value.nbytes for value in tensors.values()) > _ONE_FILE, Path(f"{path}.data")
        if is_large:  # Not by `onnx.save`, which refuses a name that the working directory has.
            data.write_text(EXPORT_MARK)
            for tensor in model.graph.initializer:
                if tensors[tensor.name].size > _INLINE and tensor.HasField("raw_data"):
                    external_data_helper.set_external_data(tensor, data.name)
        onnx.save(model, path, "protobuf")
        code = f"import onnxruntime\n\nsession = onnxruntime.InferenceSession({str(path)!r})"
        exec(code, {})
        saved = onnx.load(path, "protobuf").graph.initializer
        own = self._own.weights()
        return Exported(code, {x.name: widened(numpy_helper.to_array(x)) for x in saved if x.name in own})

    def native(self, value: Array, narrow: str | None, mode: Mode) -> Array:
        if self._is_emulated:  # Its ops still take float32.
            return np.asarray(value) if mode.wide else rounded(value, narrow)
        return np.asarray(value, narrow_dtype(narrow) if narrow and not mode.wide else None)

    def array(self, tensor: Array) -> Array:
        return widened(tensor)

    def _named(self, results: Sequence[Any]) -> Any:
        """A lone output is bare, as a model's would be."""
        names = [value.name for value in self._graph.output]
        return results[0] if len(names) == 1 else dict(zip(names, results, strict=True))

    def _match(self, inputs: Inputs) -> dict[str, tuple[str, Array]]:
        """For each given leaf, the graph's input and its value in the declared dtype."""
        declared = {value.name: value for value in self._graph.input}
        keywords = leaves(inputs.kwargs)
        names = {key: key for key in keywords if key in declared}
        free = [name for name in declared if name not in names]
        rest = leaves(inputs.args) | {key: leaf for key, leaf in keywords.items() if key not in names}
        if len(rest) > len(free):  # An export fixes flags and other plain values.
            rest = {key: leaf for key, leaf in rest.items() if isinstance(leaf, np.ndarray)}
        unknown = [key for key in rest if key in keywords]
        if len(rest) != len(free) or len(unknown) > 1:
            given = f"{len(names) + len(rest)}" + (
                f", with {', '.join(map(repr, unknown))}" if unknown else ""
            )
            raise XcheckError(
                f"the ONNX model takes {len(declared)} inputs ({', '.join(map(repr, declared))}), "
                f"and was given {given}"
            )
        names |= dict(zip(rest, free, strict=True))
        values = keywords | rest
        return {key: (name, _cast(values[key], declared[name])) for key in values if (name := names.get(key))}

    def _is_training(self) -> bool:
        nodes = self._graph.node
        flags = {node.input[2] for node in nodes if node.op_type == "Dropout" and len(node.input) > 2}
        values = [self._model.tensors[name] for name in flags & self._model.tensors.keys()]
        for node in nodes:
            if node.op_type == "Constant" and node.output[0] in flags:
                values.append(numpy_helper.to_array(node.attribute[0].t))
            elif node.op_type == "BatchNormalization":
                values.append(attributes(node).get("training_mode", 0))
        return any(values)


def _cast(value: Any, declared: ValueInfoProto) -> Array:
    if not declared.type.tensor_type.elem_type:
        raise XcheckError(f"the ONNX input {declared.name!r} is not a tensor")
    dtype = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
    with np.errstate(all="ignore"):
        array: Array = np.asarray(value).astype(dtype, order="C")
    if dtype.kind in "iub" and not np.array_equal(array, value):
        raise XcheckError(f"the ONNX input {declared.name!r} is {dtype}, which cannot hold the given values")
    return array
