"""A PyTorch model with its `make_step`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import wraps
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Failure, Tape
from xcheck.tape.frames import call_users, calling_lines, failure_of
from xcheck.tape.protocol import Inputs, Replay, Replayed
from xcheck.tape.training import StepTape, Turn, Turned
from xcheck.tape.trees import map_inputs
from xcheck_torch.boundary import Boundary
from xcheck_torch.fixed_draws import fixed
from xcheck_torch.ledger import Ledger
from xcheck_torch.places import Places, watch
from xcheck_torch.private import patched, uncompiled
from xcheck_torch.side import TorchSide
from xcheck_torch.snapshots import Restore, kept, snapshot
from xcheck_torch.step_recorder import StepRecorder
from xcheck_torch.tensors import to_array


@dataclass
class _Session:
    """The model is in a session's state only during a call, so several sessions can share a model."""

    owned: list[Any]
    resume: Restore
    step: Any = None
    failure: Failure | None = None
    """Of `make_step`."""
    optimizers: list[tuple[Optimizer, str]] = field(default_factory=list)
    """Each with the line that constructed it."""


class TorchTrainer:
    def __init__(self, side: TorchSide, make_step: Callable[..., Any]) -> None:
        self._side, self._make_step = side, make_step
        self._names = list(side.state.tensors())
        self._seed = snapshot()
        self._session: _Session | None = None
        self._recorded = side
        """A copy holds the step's tape, so that the side keeps its own."""

    def begin(self, weights: Mapping[str, Array]) -> None:
        self.end()
        side = self._side
        session = _Session(side.state.owned(), self._seed)
        with side.lent(weights), side.setting.flagged(), torch.inference_mode(False), torch.enable_grad():
            self._seed()
            try:
                with watch(), _noting(session.optimizers):
                    session.step = call_users(self._make_step, side.model)
            except Exception as error:
                session.failure = failure_of(error)
            session.resume = snapshot(session.owned)
        if not (session.failure or callable(session.step)):
            raise XcheckError(
                f"expected `make_step` to return a function, not a {type(session.step).__name__}"
            )
        self._session = session

    def turn(self, turn: Turn) -> Turned:
        with self._resumed(turn.weights) as session:
            if session.failure:
                return Turned(failure=session.failure)
            weights = self._weights()
            if turn.drops_carried:
                for weight in weights.values():
                    if weight.is_leaf and weight.grad is not None:
                        weight.grad = torch.zeros_like(weight.grad)
            boundary = Boundary(weights, turn.gradients, turn.reports)
            batch = map_inputs(turn.batch, lambda _, array: self._side.input(array))
            draws = fixed(turn.draws, self._side.model)
            try:
                # Every session would compile again, which takes longer than all its steps.
                with self._side.setting.running(), uncompiled(), boundary.watching(), draws:
                    loss = _loss(call_users(session.step, *batch.args, **batch.kwargs))
            except Exception as error:
                return Turned(failure=failure_of(error))
            deposits = {name: boundary.deposits[name] for name in weights if name in boundary.deposits}
            after = self._weights() if turn.reports else {}
            return Turned(
                loss,
                {name: np.asarray(one.own) for name, one in deposits.items() if one.own is not None},
                {name: to_array(tensor, copy=True) for name, tensor in after.items()},
                boundary.crossings,
                tuple(name for name, deposit in deposits.items() if deposit.is_carried),
            )

    def record(self, batch: Inputs, weights: Mapping[str, Array], scale: float) -> StepTape:
        side, ledger = copy(self._side), Ledger()
        self._recorded = side
        stepped: list[str] = []  # Given zeros, some optimizers write nothing.
        noting = register_optimizer_step_pre_hook(lambda *_: stepped.extend(calling_lines()[:1]))
        with noting, self._resumed(weights) as session:
            given = side.enter(ledger, batch, self._weights(), {})
            places = Places(side.state.paths(), side.state.entrances())
            recorder = StepRecorder(ledger, places, self._weights())
            ledger.recording.failure = session.failure
            if not session.failure:
                with recorder.boundary.watching():
                    side.listen(recorder, session.step, given)
            state = recorder.finish(self._weights(), scale)
        constructed = [
            line
            for optimizer, line in session.optimizers
            if recorder.updated is None
            or any(p is recorder.updated for group in optimizer.param_groups for p in group["params"])
        ]
        updates = (*(recorder.update or stepped[:1]), *constructed[:1])
        return StepTape(ledger.recording.tape(), state, updates, recorder.crossings())

    def end(self) -> None:
        self._session = None

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        return self._recorded.replay(replays)

    def impose(self, values: Mapping[int, Array]) -> Tape:
        return self._recorded.impose(values)

    def _weights(self) -> dict[str, Tensor]:
        """Asked for each time, since a step may replace a buffer."""
        tensors = self._side.state.tensors()
        return {name: tensors[name] for name in self._names if name in tensors}

    @contextmanager
    def _resumed(self, weights: Mapping[str, Array]) -> Iterator[_Session]:
        session = self._session
        assert session, "`begin` comes first"
        with kept(session.owned), torch.inference_mode(False), torch.enable_grad():
            session.resume()
            self._side.state.write(weights)
            yield session
            session.resume = snapshot(session.owned)


@contextmanager
def _noting(optimizers: list[tuple[Optimizer, str]]) -> Iterator[None]:
    construct = Optimizer.__init__

    @wraps(construct)
    def noting(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        # The user's own subclass has frames of its own before the line that constructs it.
        inside = sum("__init__" in vars(cls) and _is_users(cls) for cls in type(optimizer).mro())
        optimizers.extend((optimizer, line) for line in calling_lines()[inside : inside + 1])

    with patched(Optimizer, "__init__", noting):
        yield


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in ("torch", "builtins")


def _loss(result: object) -> float | None:
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    if isinstance(result, Tensor):
        result = to_array(result)
    if isinstance(result, np.ndarray) and result.size == 1:
        result = result.item()
    return float(result) if isinstance(result, Real) and not isinstance(result, bool) else None
