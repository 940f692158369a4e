"""What a baseline holds. `docs/baselines.md` describes how it is written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from xcheck.baselines.moves import Move
from xcheck.engine.graph import Graph
from xcheck.engine.sketches import SUMS, sketch
from xcheck.tape.data import Array, Tape, Weight, is_inexact
from xcheck.tape.protocol import About, Inputs
from xcheck.tape.training import StepTape, Turned
from xcheck.training.course import Course

PROBE_ROW = 2 * SUMS + 1


@dataclass(frozen=True)
class Measured:
    """A segment, as the engine cuts the tape against itself."""

    output: int
    inputs: tuple[int, ...]
    rounding: float
    """The relative error of the output against the segment's own twin."""
    exact: bool
    wrt: tuple[int, ...]
    sketches: Array
    """Of the gradient for each of `wrt`, in float32 and by the twin: (wrt, 2, sums)."""
    probes: Array = field(default_factory=lambda: np.zeros((0, PROBE_ROW), np.float32))
    """A row for each: the `mark` of what it feeds, a sketch of the twin's result, and float32's error."""


@dataclass(frozen=True)
class Kept:
    """A tape, with what the engine would otherwise ask its replayer."""

    tape: Tape
    moves: Mapping[int, Move]
    """For each tensor that only rearranges others."""
    segments: tuple[Measured, ...]
    rounding: Array
    """Each tensor's relative error against the twin of the whole model."""
    optimised: Mapping[int, Array] = field(default_factory=dict)
    """What optimised runs gave for the tensors that they got wrong."""
    averages: Mapping[int, tuple[int, Array]] = field(default_factory=dict)
    """For a buffer's new value: its old one, and its twin from that, from zeros and from ones."""


@dataclass(frozen=True)
class Trained:
    """A log of training, in the order in which the engine drives a reference."""

    batches: tuple[Inputs, ...]
    """One for each step that is kept."""
    inputs: int
    steps: int
    """How many the case has."""
    tapes: tuple[tuple[StepTape, Kept], ...]
    """Of the first step, and of the second if they draw random numbers."""
    real: tuple[Turned, ...]
    probe: tuple[Turned, ...]
    """On made-up weights and gradients. The step's own gradients are kept as zeros."""
    made_up: Array
    """A sketch of those weights, then of each step's gradients."""

    @property
    def course(self) -> Course:
        return Course(len(self.batches), self.batches.__getitem__, self.inputs)


@dataclass(frozen=True)
class Recording:
    label: str
    about: About
    versions: Mapping[str, str]
    layout: str | None
    inputs: Inputs
    weights: Mapping[str, Weight]
    kept: Kept
    untouched: Mapping[str, Array]
    """The outputs of the plain call, where they are not the tape's."""
    varied: bool = False
    """Constant weights were varied first, as for a copy."""
    widened: bool = False
    """The model ships in 16 bits, and was run in float32."""
    trained: Trained | None = None
    unvaried: Mapping[str, Array] = field(default_factory=dict)
    """The model's own values of the weights that were varied."""
    repeated: tuple[str, ...] | None = None
    """The weights that a second build gave again: seeded, loaded or computed. None if there was none."""
    backward: Mapping[int, Array] = field(default_factory=dict)
    """Sketches of what the framework's own backward pass gave for the tape's inputs and weights."""


@dataclass(frozen=True)
class Baseline:
    case: Mapping[str, str]
    """A digest of each part of the case."""
    sides: Mapping[str, Recording]
    raising: Mapping[str, str] = field(default_factory=dict)
    """The sides that raised, each with the exception's type."""


def activations_read(graph: Graph, nodes: tuple[int, ...], fed: Iterable[int]) -> tuple[int, ...]:
    """With its output, this identifies a segment."""
    return tuple(sorted(graph.signals.intersection([*graph.reads(nodes), *fed])))


def mark(graph: Graph, feeds: Mapping[int, Array]) -> Array:
    """Identifies a probe by its values, which another version of xcheck or of NumPy may make otherwise."""
    changes = (np.nan_to_num(x - graph.values[t]) for t, x in sorted(feeds.items()) if is_inexact(x))
    return sum(
        (np.roll(sketch(change), at) for at, change in enumerate(filter(np.any, changes))), np.zeros(SUMS)
    )


def draws_of(tape: Tape) -> list[int]:
    return [tensor for node in tape.nodes if node.kind == "random" for tensor in node.outputs]


def pinned(tape: Tape) -> Tape:
    """With its random draws as constants."""
    masks = set(draws_of(tape))
    nodes = (
        replace(node, kind="other", inputs=(), outputs=())
        if node.kind == "random"
        else replace(node, kind="mul")
        if node.kind == "dropout" and masks
        else node
        for node in tape.nodes
    )
    return replace(tape, nodes=tuple(nodes))
