"""A plain NumPy function as a side: op by op where its tape proves complete, else as one opaque call."""

import inspect
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Node, Tape, Weight, is_float
from xcheck.tape.frames import call_users, failure_of, is_users
from xcheck.tape.live import Mode, Recording, Replayer
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import About, Inputs, Replay
from xcheck.tape.trees import input_arrays, leaves, map_inputs
from xcheck_numpy.calls import NARROW, as_output
from xcheck_numpy.traced import Traced, Tracer

_ROUNDING = 2.0**-20
"""A replay makes the same calls as the function, but may sum in another order."""


class FunctionSide(Replayer):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.recording = Recording()

    def about(self) -> About:
        return About("numpy", np.__version__, gradients=False)

    def use(self, precision: Precision) -> None:
        if precision.mode not in ("own", "shipped", "float32"):
            raise XcheckError("NumPy has no precision modes")

    def weights(self) -> dict[str, Weight]:
        return {}

    def export(self, weights: Mapping[str, Array], path: Path) -> NoReturn:
        raise XcheckError("a NumPy function has no weights to export")

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        outputs = _numbers(self._call(inputs, input_arrays(inputs)))
        return {name: self.array(output) for name, output in outputs.items()}

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        try:
            results = self._call(inputs, input_arrays(inputs))
        except Exception as error:
            self._trace(inputs)
            self.recording.outputs, self.recording.failure = {}, failure_of(error)
            return self.recording.tape()
        outputs = _numbers(results)
        # A function with state of its own would keep traced arrays in it.
        repeats = _agree(self.run(inputs, {}), outputs)
        if not (repeats and self._trace(inputs) and self._is_faithful(inputs, outputs)):
            self._record_whole(inputs, outputs)
        self.recording.unseen += [
            f"the result{f' `{name}`' if name else ''} is a {type(leaf).__name__}, not an array of numbers"
            for name, leaf in results.items()
            if name not in outputs
        ]
        return self.recording.tape()

    def native(self, value: Array, narrow: str | None, mode: Mode) -> Array:
        if mode.wide and value.dtype == np.complex64:
            return value.astype(np.complex128)
        return value.astype(narrow) if narrow and not mode.unrounded else value

    def array(self, tensor: Any) -> Array:
        return np.asarray(tensor, np.float32 if tensor.dtype.name in NARROW else None)

    def replaying(self, mode: Mode) -> AbstractContextManager[object]:
        return _quiet()

    def _call(self, inputs: Inputs, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The leaves of the result, with `arrays` for the inputs' own. Plain ones are copied."""

        def argument(name: str, _: Array) -> Any:
            return arrays[name] if isinstance(arrays[name], Traced) else arrays[name].copy(order="K")

        given = map_inputs(inputs, argument)
        numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
        try:
            return leaves(call_users(self.function, *given.args, **given.kwargs))
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)

    def _trace(self, inputs: Inputs) -> bool:
        """Records op by op; False if the function would not run on traced arrays."""
        tracer = Tracer()
        recording = self.recording = tracer.recording
        traced = {name: tracer.adopt(x.copy(order="K")) for name, x in input_arrays(inputs).items()}
        recording.inputs = {name: x.tensor for name, x in traced.items()}
        try:
            with _quiet(), tracer.following(_namespace(self.function)):
                results = self._call(inputs, traced)
            for name, leaf in results.items():
                if isinstance(leaf, Traced):
                    recording.outputs[name] = tracer.adopt(leaf).current()
                elif (number := _number(leaf)) is not None:
                    recording.outputs[name] = _origin(number, tracer)
        except Exception:  # Whatever the reason, the real call stands.
            return False
        recording.escapes += [escape for escape in tracer.read_out if is_float(recording.values[escape[1]])]
        return True

    def _is_faithful(self, inputs: Inputs, outputs: Mapping[str, Array]) -> bool:
        """Data can leave the tape unseen. Then its replay does not follow the function on other inputs."""
        arrays = input_arrays(inputs)
        recorded = {name: self.recording.values[tensor] for name, tensor in self.recording.outputs.items()}
        trials = []
        draw = np.random.default_rng(0)
        for perturb in (_shrunk, _resampled, lambda x, draw: _shrunk(_resampled(x, draw), draw)):
            other = {name: perturb(x, draw) for name, x in arrays.items()}
            if any(not np.array_equal(other[name], x) for name, x in arrays.items()):
                with suppress(Exception), _quiet():  # The function may refuse these inputs.
                    trials.append((other, _numbers(self._call(inputs, other))))
        return (
            bool(trials)
            and _agree(recorded, outputs)
            and all(self._follows(*trial) for trial in [(arrays, outputs), *trials])
        )

    def _follows(self, arrays: Mapping[str, Array], outputs: Mapping[str, Array]) -> bool:
        recording = self.recording
        feeds = {recording.inputs[name]: x for name, x in arrays.items()}
        whole = Replay(tuple(range(len(recording.nodes))), feeds, tuple(recording.outputs.values()))
        (replayed,) = self.replay([whole])
        return not replayed.error and _agree(
            dict(zip(recording.outputs, replayed.values, strict=True)), outputs
        )

    def _record_whole(self, inputs: Inputs, outputs: Mapping[str, Array]) -> None:
        tracer = Tracer()
        recording = self.recording = tracer.recording
        recording.inputs = {name: tracer.tensor(x) for name, x in input_arrays(inputs).items()}
        recording.outputs = {name: tracer.tensor(x) for name, x in outputs.items()}

        def step(operands: Sequence[Array], mode: Mode) -> list[Array]:
            results = _numbers(self._call(inputs, dict(zip(recording.inputs, operands, strict=True))))
            return [as_output(results[name], mode) for name in recording.outputs]

        name, lines = _definition(self.function)
        ends = tuple(recording.inputs.values()), tuple(recording.outputs.values())
        recording.add(Node(name, "opaque", *ends, lines=lines), step)


@contextmanager
def _quiet() -> Iterator[None]:
    """For calls that the user did not ask for."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def _number(leaf: Any) -> Array | None:
    if not isinstance(leaf, int | float) and not hasattr(leaf, "__array__"):
        return None
    array = np.array(leaf)
    return array if array.dtype.kind in "biufc" or array.dtype.name in NARROW else None


def _numbers(results: Mapping[str, Any]) -> dict[str, Array]:
    return {name: number for name, leaf in results.items() if (number := _number(leaf)) is not None}


def _origin(result: Array, tracer: Tracer) -> int:
    """The tensor behind `return float(score)`; a constant if there is none."""
    for escape in tracer.read_out:
        if np.array_equal(tracer.recording.values[escape[1]], result, equal_nan=True):
            tracer.read_out.remove(escape)
            return escape[1]
    return tracer.tensor(result)


def _shrunk(x: Array, draw: np.random.Generator) -> Array:
    """Other floats with the same signs and no greater size, which most functions will take."""
    if not is_float(x):
        return x
    return np.asarray((x if x.any() else x + 1) * draw.uniform(0.5, 1, x.shape), x.dtype)


def _resampled(x: Array, draw: np.random.Generator) -> Array:
    """The same values in other places and numbers, so that labels stay labels and no class is lost."""
    distinct = np.unique(x)
    extra = draw.choice(x.ravel(), x.size - distinct.size)
    return draw.permutation(np.concatenate([distinct, extra])).reshape(x.shape)


def _agree(ours: Mapping[str, Array], real: Mapping[str, Array]) -> bool:
    def close(a: Array, b: Array) -> bool:
        if b.dtype.kind in "biu" or a.shape != b.shape:
            return np.array_equal(a, b)
        scale = float(np.abs(b[np.isfinite(b)]).max(initial=0))
        return np.allclose(a, b, rtol=0, atol=_ROUNDING * scale, equal_nan=True)

    return ours.keys() == real.keys() and all(close(ours[name], real[name]) for name in real)


def _unwrapped(function: Any) -> Any:
    """What runs when `function` is called, without its decorators and bound arguments."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _unwrapped(function.func)
    return function.__call__ if inspect.ismethod(function.__call__) else function


def _namespace(function: Any) -> dict[str, Any]:
    """The globals of the user's module that defines it."""
    function = _unwrapped(function)
    code = getattr(function, "__code__", None)
    return function.__globals__ if code and is_users(code.co_filename) else {}


def _definition(function: Any) -> tuple[str, tuple[str, ...]]:
    """The function's name, and the line of its `def` if it has one."""
    function = _unwrapped(function)
    name = getattr(function, "__name__", type(function).__name__)
    if (code := getattr(function, "__code__", None)) is None:
        return name, ()
    decorators = 0
    with suppress(OSError):
        source = inspect.getsourcelines(code)[0]
        decorators = next((at for at, line in enumerate(source) if line.lstrip().startswith("def ")), 0)
    return name, (f"{code.co_filename}:{code.co_firstlineno + decorators}",)
