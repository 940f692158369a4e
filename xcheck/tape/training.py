"""What the engine asks of a training step. The optimizer is a black box: its state is never read.

The *boundary* is where a step asks its framework for the gradient of a loss.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from xcheck.tape.data import Array, Failure, Tape
from xcheck.tape.protocol import Inputs, Replay, Replayed

COMPILED = "train_on_batch"
"""In place of a `make_step`, for a Keras model that was compiled."""
LOSS = "loss"


@dataclass(frozen=True)
class FixedDraws:
    """Values for a step's random draws with which every dropout keeps everything, and still scales it."""

    uniform: float
    """What every uniform draw gives."""
    bernoulli: float
    """A Bernoulli draw gives 1 where its probability is above this."""


@dataclass(frozen=True)
class Turn:
    """One call of the step."""

    batch: Inputs
    """The inputs, then the targets, by position."""
    weights: Mapping[str, Array] = field(default_factory=dict)
    """Written before the call; the rest keep their values."""
    gradients: Mapping[str, Array] = field(default_factory=dict)
    """Passed on at the boundary in place of these weights' own, which are still recorded.

    A step that crosses the boundary several times gets each one once in all, and zeros otherwise. A weight
    that gets no gradient of its own (None) gets no substitute.
    """
    drops_carried: bool = False
    """Discard gradients that earlier steps have left behind."""
    reports: bool = True
    """Without it, `Turned` needs only the loss and a failure."""
    draws: FixedDraws | None = None
    """They hold inside compiled code too. Without them the step draws as usual."""


@dataclass(frozen=True)
class Turned:
    loss: float | None = None
    """What the step returned: a number, or the first of a tuple, or the `loss` of a dict. Else None."""
    gradients: Mapping[str, Array] = field(default_factory=dict)
    """The side's own, dense, summed over this step's crossings, for each weight that got one."""
    weights: Mapping[str, Array] = field(default_factory=dict)
    """All of them after the call, as copies."""
    crossings: int = 0
    """How often the boundary was seen."""
    carried: tuple[str, ...] = ()
    """The weights to whose gradient that of an earlier step was added, as without `zero_grad`."""
    ignored_writes: bool = False
    """The step keeps its own copy of the weights, and so went on from its last result."""
    failure: Failure | None = None


@dataclass(frozen=True)
class StepTape:
    tape: Tape
    """Its inputs are the batch. Its one output, `LOSS`, is the sum of all that was differentiated.

    It has none if the boundary was not seen. Nodes that run outside the model are marked `outside`.
    """
    state: Mapping[str, int] = field(default_factory=dict)
    """The new value of each buffer that the step wrote and that does not depend on a gradient."""
    updates: tuple[str, ...] = ()
    """`file:line` of the call that first writes parameters; then of the optimizer's construction."""
    crossings: tuple[str, ...] = ()
    """`file:line` of each crossing; if none was seen, of a gradient that was taken in another way."""


class Trainer(Protocol):
    """A model with its `make_step`. Between `begin` and `end` the model's side is only asked to replay."""

    def begin(self, weights: Mapping[str, Array]) -> None:
        """Start afresh, from the model as it came: write `weights`, then make a new step."""

    def turn(self, turn: Turn) -> Turned: ...

    def record(self, batch: Inputs, weights: Mapping[str, Array], scale: float) -> StepTape:
        """Record the next call of the step, with its output times `scale`. No turn follows before `begin`."""

    def end(self) -> None:
        """Leave the model and all global state as they were before `begin`. The tape stays replayable."""

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]: ...

    def impose(self, values: Mapping[int, Array]) -> Tape: ...
