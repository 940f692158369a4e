"""A model with its `make_step`, stepped turn by turn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Failure, Tape
from xcheck.tape.frames import call_users, failure_of, users_lines
from xcheck.tape.protocol import Inputs, Replay, Replayed
from xcheck.tape.training import StepTape, Turn, Turned
from xcheck.tape.trees import map_inputs
from xcheck_tensorflow import settings
from xcheck_tensorflow.boundary import Boundary
from xcheck_tensorflow.guard import Guard, read
from xcheck_tensorflow.internals import Op
from xcheck_tensorflow.keras_internals import noting
from xcheck_tensorflow.regime import Regime
from xcheck_tensorflow.side import TensorFlowSide
from xcheck_tensorflow.snapshot import Snapshot
from xcheck_tensorflow.step_function import factory, has_no_python_state, loss_of
from xcheck_tensorflow.step_internals import Traces, python_ops, traced_frames
from xcheck_tensorflow.step_recorder import StepRecorder
from xcheck_tensorflow.steps import value_of
from xcheck_tensorflow.structure import Structure


class _Counting(Guard):
    """Counts the ops that use the model's variables. A call of a traced function is one."""

    def __init__(self, structure: Structure, is_narrow: bool) -> None:
        super().__init__(is_narrow)
        self.uses = 0
        self._handles = {id(held.variable.handle) for held in structure.variables.values()}

    def execute(self, op: Op, tensors: list[Any]) -> list[Any]:
        self.uses += not self._handles.isdisjoint(map(id, tensors))
        return super().execute(op, tensors)


class _Session:
    """One result of `make_step`, with its traces."""

    def __init__(self, structure: Structure, regime: Regime) -> None:
        self.structure = structure
        self.regime = regime
        self.boundary = Boundary(structure.variables)
        self.traces = Traces()
        self.making, self.turning = (_Counting(structure, regime.is_narrow) for _ in range(2))
        self.made = Guard()
        """Holds the variables that `make_step` used, as it left them."""
        with regime.on_settings():
            self.settings = self.first_settings = settings.Settings()
        self.step: Any = None
        self.failure: Failure | None = None
        self.turns = 0
        self._python_ops = python_ops()
        self.left: Snapshot | None = None
        """Its Python state at `end`, if it can be begun again from there."""

    @property
    def is_repeatable(self) -> bool:
        """Each turn was one traced call, and nothing else saw a weight: its variables are all its state."""
        calls_python = python_ops() != self._python_ops
        return not (self.failure or self.making.uses or calls_python) and 0 < self.turns == self.turning.uses

    @contextmanager
    def running(self) -> Iterator[None]:
        """Other trainers and the user run between its calls, so it has global settings of its own."""
        with settings.kept(), self.traces.used():
            self.settings.install()
            try:
                yield
            finally:
                self.settings = settings.Settings()


class TensorFlowTrainer:
    """Tracing takes longer than all turns, so a step with no state in Python is rewound, not made again."""

    def __init__(self, side: TensorFlowSide, make_step: object) -> None:
        self._side = side
        self._make_step = factory(side.model, make_step)
        self._undo = ExitStack()
        self._session: _Session
        self._spare: _Session | None = None
        self._weights: Mapping[str, Array] = {}

    def begin(self, weights: Mapping[str, Array]) -> None:
        self.end()
        spare, self._spare, self._weights = self._spare, None, weights
        regime = self._side.regime()
        with ExitStack() as undo:
            structure = undo.enter_context(regime.on_model())
            undo.callback(Snapshot(self._side.model, self._make_step).restore)
            session = self._session = (
                spare if spare and spare.regime is regime else _Session(structure, regime)
            )
            original = Guard()
            original.save([held.variable.handle for held in session.structure.variables.values()])
            for guard in (original, session.making, session.turning):
                undo.callback(guard.restore)
            original.write(session.structure.variables, weights)
            if session.left:
                session.left.restore()
                session.made.restore()
                session.settings = session.first_settings
            else:
                self._make(session)
            undo.callback(self._keep, session)
            self._undo = undo.pop_all()

    def _make(self, session: _Session) -> None:
        with session.running(), noting(), session.boundary.watching(), session.making.on_ops():
            try:
                session.step = call_users(self._make_step, self._side.model)
            except Exception as error:
                session.failure = failure_of(error)
        if not session.failure and not callable(session.step):
            raise XcheckError(
                f"`make_step` returned {type(session.step).__name__}, not a function\n"
                "help: return the function that takes a batch, updates the model and returns the loss"
            )
        session.first_settings = session.settings
        session.made.save(session.making.handles)

    def _keep(self, session: _Session) -> None:
        if session.is_repeatable and has_no_python_state(session.step):
            session.left, self._spare = Snapshot(self._side.model, self._make_step), session

    def end(self) -> None:
        self._undo.close()

    def turn(self, turn: Turn) -> Turned:
        session = self._ready(turn.batch)
        if session.regime.is_emulated:
            raise XcheckError(
                f"a training step cannot run in {session.regime.name} here: it would have to be emulated\n"
                "help: TF32 needs `device: cuda`, and the 16-bit modes need a model made of Keras layers"
            )
        if session.step is None:
            return Turned(failure=session.failure)
        variables, boundary = session.structure.variables, session.boundary
        session.turning.write(variables, turn.weights)
        boundary.open(turn.gradients, turn.draws)
        batch = map_inputs(turn.batch, lambda _, array: tf.constant(array))
        session.turns += 1
        with session.running(), boundary.watching(), session.turning.on_ops():
            try:
                result = call_users(session.step, *batch.args, **batch.kwargs)
            except Exception as error:
                session.failure = _failure(error)
                return Turned(failure=session.failure)
        turned = Turned(loss_of(result), crossings=boundary.crossings())
        if not turn.reports:
            return turned
        weights = {name: np.array(value_of(read(held.variable.handle))) for name, held in variables.items()}
        return replace(turned, gradients=boundary.gradients(), weights=weights)

    def record(self, batch: Inputs, weights: Mapping[str, Array], scale: float) -> StepTape:
        session = self._ready(batch)
        recorder = StepRecorder(session.structure)
        if session.step is None:
            recorder.recording.failure = session.failure
        else:
            # A step that is rewound later must not keep what this eager call leaves in Python.
            with ExitStack() as stack, session.running():
                stack.callback(Snapshot(self._side.model, session.step).restore)
                recorder.call(session.step, batch, weights, lambda _: recorder.finish(scale))
        state = recorder.conclude()
        written = weights if session.turns else {**self._weights, **weights}
        return StepTape(self._side.adopt(recorder, written), state, recorder.updates, recorder.crossings)

    def _ready(self, batch: Inputs) -> _Session:
        """A model that is not built yet is built first, from the fewest leading arrays that it accepts."""
        if not self._session.structure.is_built:
            self.end()
            for count in range(1, len(batch.args) + 1):
                if not self._side.record(Inputs(batch.args[:count]), {}).failure:
                    break
            self.begin(self._weights)
            self._session.structure.is_built = True
        return self._session

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        return self._side.replay(replays)

    def impose(self, values: Mapping[int, Array]) -> Tape:
        return self._side.impose(values)


def _failure(error: Exception) -> Failure:
    failure = failure_of(error)
    return replace(failure, lines=users_lines(traced_frames(error)) or failure.lines)
