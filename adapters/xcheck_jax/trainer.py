"""A JAX training step as a `Trainer`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import jax
import numpy as np

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Failure
from xcheck.tape.live import Recording
from xcheck.tape.protocol import Inputs
from xcheck.tape.training import LOSS, StepTape, Turn, Turned
from xcheck.tape.trees import input_arrays, map_inputs
from xcheck_jax.borrowing import at_any_level
from xcheck_jax.boundary import Compilations, hooked
from xcheck_jax.exchange import Exchange
from xcheck_jax.fixed_draws import fixed
from xcheck_jax.flax_models import Trainable
from xcheck_jax.matching import Matcher, Names, Site, Survey
from xcheck_jax.models import copied
from xcheck_jax.precision import is_emulated
from xcheck_jax.replay import JaxReplayer, on_tape
from xcheck_jax.session import Session
from xcheck_jax.side import JaxSide, failure_in, sources
from xcheck_jax.steptape import Marker, StepRecorder

T = TypeVar("T")

_SMALL = 2**17
"""With fewer elements than this in its weights and batch, a step takes longer to optimise than to run."""


class JaxTrainer(JaxReplayer):
    def __init__(self, side: JaxSide, make_step: object) -> None:
        if not callable(make_step):
            raise XcheckError(f"a JAX model needs a `make_step(model)` function, not {make_step!r}")
        self.recording = Recording()
        self._side, self._make_step = side, make_step
        self._compilations = Compilations()
        self._session: Session | Failure | None = None
        self._start: Mapping[str, Array] | None = None
        """The weights given to `begin`, until the step is called."""
        self._batch: Inputs | None = None
        self._located = bool(side.model.nnx_classes)
        self._prepare()

    def _prepare(self) -> None:
        assert isinstance(self._side.model, Trainable)
        self._model = self._side.model
        self._matcher = Matcher(self._model.weights(), self._survey)
        self._exchange = Exchange(self._model.arrays({}), self._matcher)

    def settings(self) -> AbstractContextManager[None]:
        return self._side.settings()

    def begin(self, weights: Mapping[str, Array]) -> None:
        if self._model is not self._side.model:
            self._prepare()
        self._start = weights
        try:
            with self._running(self._batch), hooked(self._exchange):
                self._session = Session(self._model, self._make_step, weights, located=self._located)
        except XcheckError:
            raise
        except Exception as error:
            self._session = failure_in(error)

    def end(self) -> None:
        self._session = self._start = self._batch = None

    def turn(self, turn: Turn) -> Turned:
        if is_emulated(self._side.precision):
            raise XcheckError("a JAX training step cannot run in emulated TF32\nhelp: use `device: cuda`")
        return self._either_way(lambda: self._turn(turn), lambda turned: turned.failure)

    def record(self, batch: Inputs, weights: Mapping[str, Array], scale: float) -> StepTape:
        return self._either_way(lambda: self._record(batch, weights, scale), lambda step: step.tape.failure)

    def _either_way(self, call: Callable[[], T], failure: Callable[[T], Failure | None]) -> T:
        """Layers that carry different paths differ in structure, so a step cannot stack or blend them."""
        start, self._start = self._start, None
        result = call()
        if (first := failure(result)) and self._located and start is not None:
            self._located = False
            self.begin(start)
            self._start = None
            recording, plain = self.recording, call()
            if not (second := failure(plain)) or second.lines != first.lines:
                return plain
            self._located, self.recording = True, recording
        return result

    @contextmanager
    def _running(self, batch: Inputs | None) -> Iterator[None]:
        self._batch = batch
        self._matcher.restart()
        arrays = (*self._model.arrays({}).values(), *input_arrays(batch or Inputs()).values())
        small = sum(array.size for array in arrays) < _SMALL
        with self.settings(), self._compilations.sharing(quick=small):
            yield

    def _open(self) -> Session | Failure:
        if self._session is None:
            raise RuntimeError("`begin` comes first")
        return self._session

    def _turn(self, turn: Turn) -> Turned:
        if isinstance(session := self._open(), Failure):
            return Turned(failure=session)
        batch, arrays = self._side.canonical(turn.batch), self._model.arrays(turn.weights)
        written = {name: arrays[name] for name in turn.weights}
        with self._running(batch):
            self._exchange.load(turn.gradients)
            try:
                if written:
                    session.write(copied(written))
                with hooked(self._exchange), fixed(turn.draws):
                    loss = _loss_of(session.call(map_inputs(batch, lambda _, array: jax.device_put(array))))
                if not turn.reports:
                    return Turned(loss)
                weights = {name: on_tape(array).copy() for name, array in session.read().items()}
                gradients, crossings, ignored = self._exchange.unload(written)
            except Exception as error:
                self._session = failure_in(error)
                return Turned(failure=self._session)
        return Turned(loss, gradients, weights, crossings, ignored_writes=ignored)

    def _record(self, batch: Inputs, weights: Mapping[str, Array], scale: float) -> StepTape:
        recorder, session, state = StepRecorder(), self._open(), {}
        self.recording = recorder.recording
        if isinstance(session, Failure):
            self.recording.failure = session
            return StepTape(self.recording.tape())
        batch = self._side.canonical(batch)
        current = {name: np.array(array) for name, array in session.read().items()}
        arrays = self._model.arrays(current | dict(weights))
        with self._running(batch), hooked(Marker(self._matcher)), self._model.calling() as path_of:
            try:
                with _traced(recorder, session, batch, arrays):
                    own, new = self._model.weights(), session.read()
                    state = recorder.finish(scale, {n: new[n] for n in own if not own[n].parameter})
            except Exception as error:
                self.recording.failure = failure_in(error, path_of(error))
        crossings = tuple(recorder.crossings) or recorder.derivative
        return StepTape(self.recording.tape(), state, recorder.update + session.built, crossings)

    def _survey(self) -> Survey | None:
        """Run a step of its own, on weights that all differ. This is asked for in the middle of a trace."""
        if self._batch is None:
            return None
        generator, marker, recorder = np.random.default_rng(0), Marker(None), StepRecorder(surveying=True)
        distinct = {n: generator.uniform(0.001, 0.1, a.shape) for n, a in self._model.arrays({}).items()}
        with (
            jax.core.eval_context(),
            hooked(marker),
            self._model.calling(),
            suppress(Exception),
        ):  # The real run reports errors.
            session = Session(self._model, self._make_step, distinct, located=self._located)
            with _traced(recorder, session, self._batch, self._model.arrays(distinct)):
                pass
        survey: dict[Site, list[Names]] = {}
        for crossing in marker.crossings:
            if crossing.names is not None:
                survey.setdefault(crossing.site, []).append(crossing.names)
        return survey


@contextmanager
def _traced(
    recorder: StepRecorder, session: Session, batch: Inputs, arrays: Mapping[str, Any]
) -> Iterator[None]:
    """Call the step under the recorder. In the body, what it wrote can still be read."""
    inputs, recorder.weights = sources(recorder, batch, arrays)
    with at_any_level(), recorder.tracing():
        for given in (session.first, session.read()):
            for name, array in given.items():
                recorder.identify(array, recorder.weights[name])
        session.write(recorder.weights)
        session.call(map_inputs(batch, lambda name, _: inputs[name]))
        yield


def _loss_of(result: Any) -> float | None:
    while isinstance(result, tuple | list | Mapping) and result:
        result = result.get(LOSS) if isinstance(result, Mapping) else result[0]
    if isinstance(result, int | float | np.number | np.ndarray | jax.Array) and np.size(result) == 1:
        return float(np.asarray(result).item())
    return None
