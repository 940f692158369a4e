"""A Keras model, `tf.Module`, SavedModel or function as one side of a comparison."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Tape, Weight
from xcheck.tape.frames import call_users, is_out_of_memory
from xcheck.tape.live import Mode, Recording, Replayer
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import About, Backward, Exported, Gradients, Inputs, Replay
from xcheck.tape.trees import leaves, map_inputs
from xcheck_tensorflow import emulation, files, settings
from xcheck_tensorflow.calling import adapted, declared_inputs, entry_point
from xcheck_tensorflow.guard import Guard, read
from xcheck_tensorflow.keras_internals import noting, require_versions, stock_classes
from xcheck_tensorflow.recorder import Recorder
from xcheck_tensorflow.regime import Regime, device
from xcheck_tensorflow.steps import value_of
from xcheck_tensorflow.structure import Structure


class TensorFlowSide(Replayer):
    """A model that is not built yet gets its weights, and keeps them, at the first `run` or `record`."""

    def __init__(self, model: object) -> None:
        require_versions()
        backend = sys.modules["keras"].backend.backend() if "keras" in stock_classes(model).values() else None
        if backend not in (None, "tensorflow"):
            raise XcheckError(
                f"this Keras model runs on the {backend} backend, and only TensorFlow's can be recorded\n"
                "help: set KERAS_BACKEND=tensorflow before Keras is imported"
            )
        if not tf.executing_eagerly():
            raise XcheckError(
                "TensorFlow is in graph mode, in which nothing can be recorded\n"
                "help: save a TensorFlow 1 graph as a SavedModel, and point at its folder"
            )
        self.recording = Recording()
        self.model = model
        self._function = entry_point(model)
        self._training = False
        self._recorded: dict[int, Any] = {}
        """The tensor behind each array of the recording, by the array's `id`."""
        self._in_float32 = False
        """The recording is an emulation, whose 16-bit values are held in float32 tensors."""
        self._was_called = False
        self.use(Precision())

    def about(self) -> About:
        regime = self.regime()
        modules = regime.structure.modules.values()
        packages = sorted({package for module in modules for package in stock_classes(module).values()})
        versions = ", ".join(f"{package} {sys.modules[package].__version__}" for package in packages)
        formats = (getattr(module, "data_format", None) for module in modules)
        specs = leaves(declared_inputs(self._function)).values()
        shapes = [tf.TensorShape(spec.shape) for spec in specs]
        return About(
            "tensorflow",
            f"{tf.__version__} ({versions})" if versions else tf.__version__,
            device=device(),
            training=self._training,
            channels_first=next(filter(None, formats), None) in ("channels_first", "NCW", "NCHW", "NCDHW"),
            input_shapes=() if any(shape.rank is None for shape in shapes) else tuple(map(tuple, shapes)),
            precision=regime.name,
            emulated=regime.is_emulated or self._imitated,
            flags=regime.flags,
        )

    def weights(self) -> dict[str, Weight]:
        return {
            name: Weight(value_of(read(held.variable.handle)), held.parameter, held.trainable, held.gates)
            for name, held in Structure(self.model).variables.items()
        }

    def use(self, precision: Precision) -> None:
        self._regime, self._imitated = Regime(Structure(self.model), precision), False

    def regime(self) -> Regime:
        self._regime.survey(Structure(self.model))
        return self._regime

    def _regime_when_built(self, inputs: Inputs) -> Regime:
        if not self.regime().needs_building or self._was_called:
            return self._regime
        self._was_called = not self._record(Structure(self.model), inputs, {}).recording.failure
        return self.regime()

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        regime = self._regime_when_built(inputs)
        if regime.is_emulated:
            return self._run_by_recording(inputs, weights)
        given = map_inputs(inputs, lambda _, array: tf.constant(array))
        try:
            with self._untouched(regime, weights):
                outputs = _tensors(call_users(adapted(self._function), *given.args, **given.kwargs))
        except tf.errors.OpError:
            if not regime.is_narrow:
                raise
            return self._run_by_recording(inputs, weights)  # Nothing can stand in for a kernel in a graph.
        return {name: value_of(tensor) for name, tensor in outputs.items() if tensor is not None}

    def backward(self, inputs: Inputs, weights: Mapping[str, Array], asked: Backward) -> Gradients | None:
        regime, tensors = self._regime_when_built(inputs), dict[str, Any]()
        if regime.is_emulated:
            return None
        given = map_inputs(inputs, lambda name, array: tensors.setdefault(name, tf.constant(array)))
        try:
            with self._untouched(regime, weights) as structure:
                at = [
                    *map(tensors.get, asked.inputs),
                    *(structure.variables[n].variable for n in asked.weights),
                ]
                with tf.GradientTape() as tape:
                    tape.watch(at)
                    outputs = _tensors(call_users(adapted(self._function), *given.args, **given.kwargs))
                ends = [outputs[name] for name in asked.cotangents]
                return Gradients(tuple(map(value_of, _gradients(tape, ends, asked.cotangents.values(), at))))
        except Exception as error:  # An op has no gradient, or no kernel for it on this device.
            if is_out_of_memory(error):
                raise
            return Gradients()

    @contextmanager
    def _untouched(self, regime: Regime, weights: Mapping[str, Array]) -> Iterator[Structure]:
        guard = Guard(regime.is_narrow)
        with (
            regime.applied() as structure,
            guard.loaded(structure.variables, weights),
            noting(),
            guard.on_ops(),
        ):
            yield structure
        self._imitated |= guard.imitated

    def _run_by_recording(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        last = self.recording, self._recorded, self._in_float32
        try:
            tape = self.record(inputs, weights)
        finally:
            self.recording, self._recorded, self._in_float32 = last
        if tape.failure:
            raise XcheckError(" at ".join((tape.failure.message, *tape.failure.lines[:1])))
        return {name: tape.values[tensor] for name, tensor in tape.outputs.items()}

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        with self._regime_when_built(inputs).applied() as structure:
            recorder = self._record(structure, inputs, weights)
        if recorder.made_variables:  # That call built the model.
            with self.regime().applied() as structure:
                recorder = self._record(structure, inputs, weights)
        return self.adopt(recorder, weights)

    def _record(self, structure: Structure, inputs: Inputs, weights: Mapping[str, Array]) -> Recorder:
        recorder = Recorder(structure)

        def finish(result: Any) -> None:
            for name, tensor in _tensors(result).items():
                if tensor is None:
                    recorder.recording.unseen.append(
                        f"the output {name!r}, which is not a dense tensor of numbers"
                    )
                else:
                    recorder.recording.outputs[name] = recorder.number(tensor)

        recorder.call(adapted(self._function), inputs, weights, finish)
        return recorder

    def adopt(self, recorder: Recorder, weights: Mapping[str, Array]) -> Tape:
        """Make its recording the one to replay."""
        self.recording, self._training = recorder.recording, recorder.training
        self._imitated |= recorder.imitated
        self._in_float32 = self._regime.is_emulated
        if self._regime.is_emulated:
            self._recorded = {}
            self._emulate(weights)
        else:
            self._recorded = dict(zip(map(id, self.recording.values), recorder.tensors, strict=True))
        return self.recording.tape()

    def _emulate(self, weights: Mapping[str, Array]) -> None:
        recording, regime = self.recording, self._regime
        if regime.widens:
            emulation.widen(recording)
            for name, value in weights.items():  # The variables have rounded them.
                tensor = recording.weights[name]
                recording.values[tensor] = value.astype(recording.values[tensor].dtype)
        if regime.rounds:
            emulation.round_ops(recording, regime.precision)
        made = tuple(tensor for node in recording.nodes for tensor in node.outputs)
        [result] = self.replay([Replay(tuple(range(len(recording.nodes))), {}, made)])
        if result.error:
            raise XcheckError(f"{regime.name} cannot be emulated for this TensorFlow model: {result.error}")
        for tensor, value in zip(made, result.values, strict=True):
            recording.values[tensor] = value

    def export(self, weights: Mapping[str, Array], path: Path) -> Exported:
        structure = Structure(self.model)
        with Guard().loaded(structure.variables, weights):
            code, module = files.export(structure, path)
        with Guard().loaded(structure.variables, {name: x.value for name, x in self.weights().items()}):
            exec(code, {"model": module, "tf": tf})
            return Exported(code, {name: x.value for name, x in self.weights().items()})

    def native(self, value: Array, narrow: str | None, mode: Mode) -> Any:
        if (tensor := self._recorded.get(id(value))) is not None and not narrow:
            return tensor
        tensor = tf.constant(value)
        return tf.cast(tensor, narrow) if narrow and not (mode.wide or self._in_float32) else tensor

    def replaying(self, mode: Mode) -> AbstractContextManager[object]:
        return settings.tf32(self._regime.tf32 and not mode.wide)

    def array(self, tensor: Any) -> Array:
        return value_of(tensor)

    def pull_back(
        self, function: Callable[[Sequence[Any]], list[Any]], at: list[Any], cotangents: Sequence[Array]
    ) -> tuple[list[Any], list[Any] | None]:
        at = [tf.identity(tensor) for tensor in at]  # One array may be fed for several tensors.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(at)
            values = [tf.identity(value) for value in function(at)]
        try:
            # A backward op may lack a 16-bit kernel where the forward one has it.
            with Guard(is_narrow=True).on_ops() if self.recording.narrow else nullcontext():
                return values, _gradients(tape, values, cotangents, at)
        except (LookupError, NotImplementedError, tf.errors.NotFoundError, tf.errors.UnimplementedError):
            return values, None


def _gradients(tape: Any, values: Sequence[Any], cotangents: Iterable[Array], at: Sequence[Any]) -> list[Any]:
    pairs = [
        (y, c) for y, c in zip(values, cotangents, strict=True) if y.dtype.is_floating or y.dtype.is_complex
    ]
    upstream = [tf.cast(tf.constant(cotangent), value.dtype) for value, cotangent in pairs]
    found = tape.gradient([value for value, _ in pairs], at, upstream, unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in found]


def _tensors(result: Any) -> dict[str, Any]:
    """Each leaf of a result as a tensor, or None if it has no such form."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, int | float | np.number | np.bool_ | np.ndarray):
            leaf = np.asarray(leaf)
            return tf.constant(leaf) if leaf.dtype.kind in "biufc" else None
        if isinstance(leaf, tf.Tensor | tf.Variable) or "Variable" in stock_classes(leaf):
            return None if leaf.dtype == tf.string else tf.convert_to_tensor(leaf)
        return None

    return {name: convert(leaf) for name, leaf in leaves(result).items()}
