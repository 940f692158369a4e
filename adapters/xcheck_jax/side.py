"""A JAX model as a side."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Failure, Node, Tape, Weight
from xcheck.tape.frames import failure_of, is_out_of_memory
from xcheck.tape.live import Mode, Recording
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import About, Backward, Exported, Gradients, Inputs
from xcheck.tape.trees import input_arrays, leaves, map_inputs
from xcheck_jax import compat
from xcheck_jax.models import Model, copied
from xcheck_jax.ops import compiler_options, held, is_key, is_narrow
from xcheck_jax.precision import Dtypes, flags, is_emulated, matmuls, on_gpu
from xcheck_jax.replay import JaxReplayer, conjugate, on_tape, step_of
from xcheck_jax.tracing import Recorder

_FILTERED = "\n--------------------\nFor simplicity, JAX has removed"


class JaxSide(JaxReplayer):
    def __init__(self, model: Model) -> None:
        self._own = self.model = model
        """The model in the dtypes of the precision in force."""
        self.precision = Precision()
        self._training = model.training
        self._compiled: dict[str, Any] = {}
        self.recording = Recording()

    def about(self) -> About:
        return About(
            "jax",
            self.model.versions,
            f"cuda ({jax.devices()[0].device_kind})" if on_gpu() else jax.default_backend(),
            training=self._training,
            channels_first=False,
            precision=self.precision.mode if self.model.dtypes else self.model.precision(),
            emulated=is_emulated(self.precision),
            flags=flags(self.precision),
        )

    def use(self, precision: Precision) -> None:
        if (dtypes := Dtypes.of(precision.mode)) != self.model.dtypes:
            self.model, self._compiled = self._own.cast(dtypes) if dtypes else self._own, {}
        self.precision = precision

    @contextmanager
    def settings(self) -> Iterator[None]:
        with matmuls(self.precision), self.model.configured():
            yield

    def canonical(self, inputs: Inputs) -> Inputs:
        inputs, dtypes = map_inputs(inputs, _canonical), self.model.dtypes
        if dtypes and is_narrow(dtypes.parameters):
            return map_inputs(inputs, lambda _, array: dtypes.weight(array, parameter=True))
        return inputs

    def weights(self) -> dict[str, Weight]:
        return self._own.weights()

    def export(self, weights: Mapping[str, Array], path: Path) -> Exported:
        return self._own.export(self._own.arrays(weights), path)

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        inputs, arrays = self.canonical(inputs), self.model.arrays(weights)
        with self.settings():
            if is_emulated(self.precision):
                recording = self._record(inputs, arrays)
                if not recording.failure:  # Else the run below raises it.
                    return {name: recording.values[tensor] for name, tensor in recording.outputs.items()}
            outputs = self._run(inputs, arrays)
        return {name: on_tape(output) for name, output in outputs.items()}

    def backward(self, inputs: Inputs, weights: Mapping[str, Array], asked: Backward) -> Gradients | None:
        if is_emulated(self.precision):
            return None
        inputs = self.canonical(inputs)
        call = self._function(map_inputs(inputs, lambda name, array: np.empty(0)))

        def pull(arrays: dict[str, Any], held: dict[str, Any], cotangents: dict[str, Any]) -> list[Any]:
            def outputs(*chosen: dict[str, Any]) -> dict[str, Any]:
                results = call(arrays | chosen[0], held | chosen[1])
                return {name: jnp.asarray(results[name]) for name in cotangents}

            at = {name: arrays[name] for name in asked.inputs}, {name: held[name] for name in asked.weights}
            results, vjp = jax.vjp(outputs, *at)
            found = vjp({name: x.astype(results[name].dtype) for name, x in cotangents.items()})
            return [*map(found[0].__getitem__, asked.inputs), *map(found[1].__getitem__, asked.weights)]

        cotangents = {name: conjugate(x) for name, x in asked.cotangents.items()}
        arguments = input_arrays(inputs), self.model.arrays(weights), cotangents
        largest = max(value.size for value in self.recording.values)
        options = compiler_options(largest, (node.args for node in self.recording.nodes))
        try:
            with self.settings():
                found = jax.jit(pull).lower(*arguments).compile(options)(*arguments)
        except Exception as error:  # Python reads values, or an op has no reverse-mode rule.
            if is_out_of_memory(error):
                raise
            return Gradients()
        return Gradients(tuple(conjugate(on_tape(gradient)) for gradient in found))

    def _run(self, inputs: Inputs, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        template = map_inputs(inputs, lambda name, array: np.empty(0))
        call = self._function(template)
        arguments = input_arrays(inputs), weights
        if self.model.compiles:
            # Python that reads values cannot be compiled. A real error is raised again below.
            with suppress(Exception):
                compiled = self._compiled.setdefault(repr(template), jax.jit(call))
                return dict(jax.block_until_ready(compiled(*arguments)))
        return call(*copied(arguments))  # The model may donate them.

    def _function(self, template: Inputs) -> Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]]:
        """The model's tensor outputs as a function of its array inputs and its weights."""

        def call(arrays: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
            # Scopes are only names, and `nn.jit` keeps this trace for `record`.
            with self.model.calling():
                result = self.model.call(weights, map_inputs(template, lambda n, _: arrays[n]), located=False)
            return OrderedDict((name, leaf) for name, leaf in leaves(result).items() if _is_tensor(leaf))

        return call

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        with self.settings():
            self.recording = self._record(self.canonical(inputs), self.model.arrays(weights))
        self.model.note(tape := self.recording.tape())
        return tape

    def _record(self, inputs: Inputs, arrays: Mapping[str, Any]) -> Recording:
        recording = self._trace(inputs, arrays, located=True)
        if recording.failure and self.model.nnx_classes:
            # Layers that carry different paths differ in structure, so a model cannot stack them.
            unlocated = self._trace(inputs, arrays, located=False)
            recording = recording if unlocated.failure else unlocated
        if failure := recording.failure:
            try:
                outputs = self._run(inputs, arrays)
            except Exception:
                # `jit` runs nothing of a function that raises while it is traced.
                with jax.disable_jit():
                    further = self._trace(inputs, arrays, located=True)
                if further.failure and further.failure.lines[:1] == failure.lines[:1]:
                    recording = further
            else:
                recording = self._opaque(inputs, arrays, outputs, failure.message)
        return recording

    def _trace(self, inputs: Inputs, weights: Mapping[str, Any], *, located: bool) -> Recording:
        recorder = Recorder()
        recording = recorder.recording
        arrays, tensors = sources(recorder, inputs, weights)
        with self.model.calling() as path_of, recorder.tracing():
            try:
                result = self.model.call(
                    tensors, map_inputs(inputs, lambda name, _: arrays[name]), located=located
                )
            except Exception as error:
                recording.failure = failure_in(error, path_of(error))
                return recording
        self._training = recorder.training if located else self.model.training
        for name, leaf in leaves(result).items():
            if _is_tensor(leaf):
                recording.outputs[name] = recorder.number(recorder.lift(leaf))
            else:
                recording.unseen.append(
                    f"{f'output `{name}`' if name else 'the output'} is a {type(leaf).__name__}"
                )
        return recording

    def _opaque(
        self, inputs: Inputs, weights: Mapping[str, Any], outputs: Mapping[str, Any], reason: str
    ) -> Recording:
        """The whole call as one node, for a model that runs but cannot be traced."""
        if is_emulated(self.precision):
            raise XcheckError(
                f"TF32 cannot be emulated in a model that cannot be traced: {reason.splitlines()[0]}"
            )
        recorder = Recorder()
        recording = recorder.recording
        arrays, tensors = sources(recorder, inputs, weights)
        recording.outputs = {name: recorder.number(recorder.source(o)) for name, o in outputs.items()}
        function = self._function(inputs)

        def call(*values: Any) -> list[Any]:
            given = (
                dict(zip(arrays, values, strict=False)),
                dict(zip(tensors, values[len(arrays) :], strict=True)),
            )
            return list(function(*given).values())

        operands = [*arrays.values(), *tensors.values()]
        rule = _Whole(call, [operand.dtype for operand in operands], jax.config.jax_enable_x64)
        node = Node(
            "call", "opaque", tuple(map(recorder.number, operands)), tuple(recording.outputs.values())
        )
        recording.add(node, step_of(rule))
        recording.unseen.append(f"the inside of the model, which cannot be traced: {reason.splitlines()[0]}")
        return recording


@dataclass(frozen=True)
class _Whole:
    """Replays a whole call in the model's own precision."""

    function: Callable[..., list[Any]]
    dtypes: Sequence[Any]
    x64: bool

    def _operands(self, values: Sequence[Any], mode: Mode) -> list[Any]:
        mode.exact &= not mode.wide
        return [jax.device_put(np.array(v, dtype)) for v, dtype in zip(values, self.dtypes, strict=True)]

    def forward(self, values: Sequence[Any], mode: Mode) -> list[Any]:
        with compat.enable_x64(self.x64):
            return _as_held(self.function(*self._operands(values, mode)), mode)

    def backward(
        self, values: Sequence[Any], wrt: tuple[int, ...], cotangents: dict[int, Any], mode: Mode
    ) -> list[Any]:
        def function(*chosen: Any) -> dict[int, Any]:
            results = self.function(
                *(dict(enumerate(operands)) | dict(zip(wrt, chosen, strict=True))).values()
            )
            return {at: results[at] for at in cotangents}

        with compat.enable_x64(self.x64):
            operands = self._operands(values, mode)
            try:
                results, pull = jax.vjp(function, *(operands[at] for at in wrt))
            except Exception as error:
                raise NotImplementedError("the model cannot be differentiated") from error
            return _as_held(pull({at: cotangents[at].astype(r.dtype) for at, r in results.items()}), mode)


def failure_in(error: Exception, path: str = "") -> Failure:
    failure = failure_of(error, path)
    return replace(failure, message=failure.message.partition(_FILTERED)[0])


def _as_held(results: Sequence[Any], mode: Mode) -> list[Any]:
    return [held(array, array.dtype, mode) for array in map(np.asarray, results)]


def sources(
    recorder: Recorder, inputs: Inputs, weights: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    arrays = {name: recorder.source(array) for name, array in input_arrays(inputs).items()}
    tensors = {name: recorder.source(array) for name, array in weights.items()}
    recorder.recording.inputs = {name: recorder.number(tensor) for name, tensor in arrays.items()}
    recorder.recording.weights = {name: recorder.number(tensor) for name, tensor in tensors.items()}
    return arrays, tensors


def _is_tensor(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, int | float) or (isinstance(leaf, jax.Array) and not is_key(leaf))


def _canonical(name: str, array: Array) -> Array:
    """A copy in the dtype that JAX would give it: 32 bits, unless x64 is enabled."""
    if not _is_tensor(array):
        raise XcheckError(f"input `{name}` has dtype {array.dtype}, which JAX does not have")
    result = array.astype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    if array.dtype.kind in "iu" and not np.array_equal(result, array):
        raise XcheckError(
            f"input `{name}` has integers that do not fit JAX's {result.dtype}\nhelp: enable `jax_enable_x64`"
        )
    return result
