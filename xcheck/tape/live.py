"""What every live side shares: writing a tape, and running parts of it again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Failure, Node, Tape, is_inexact
from xcheck.tape.frames import is_out_of_memory
from xcheck.tape.protocol import Backward, Gradients, Inputs, Replay, Replayed
from xcheck.tape.spill import Spill


@dataclass
class Mode:
    """How one replay runs. A step that cannot honour `wide` computes in float32 and clears `exact`."""

    wide: bool
    unrounded: bool
    exact: bool = True


Step: TypeAlias = Callable[[Sequence[Any], Mode], Sequence[Any]]
"""Runs a node on the framework's tensors, without changing them, and returns the node's outputs."""


@dataclass
class Recording:
    """A tape being written, with the step that replays each node."""

    nodes: list[Node] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    values: list[Array] = field(default_factory=list)
    narrow: dict[int, str] = field(default_factory=dict)
    inputs: dict[str, int] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)
    failure: Failure | None = None
    escapes: list[tuple[int, int, str]] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    replaced: list[Array] = field(default_factory=list)
    """Values from before `impose`. An adapter may know them by their ids, which must stay theirs."""
    spill: Spill | None = field(default_factory=Spill)
    """None where the framework holds on to every tensor anyway."""

    def tensor(self, value: Array, narrow: str | None = None) -> int:
        """Number a new tensor. `value` must never change; `narrow` is its dtype if it was widened."""
        if narrow:
            self.narrow[len(self.values)] = narrow
        self.values.append(value)
        return len(self.values) - 1

    def add(self, node: Node, step: Step) -> None:
        self.nodes.append(node)
        self.steps.append(step)
        if self.spill:
            for tensor in node.outputs:
                self.values[tensor] = self.spill.kept(self.values[tensor])

    def escape(self, tensor: int, line: str) -> None:
        self.escapes.append((len(self.nodes), tensor, line))

    def tape(self) -> Tape:
        return Tape(
            tuple(self.nodes),
            tuple(self.values),
            self.narrow,
            self.inputs,
            self.weights,
            self.outputs,
            self.failure,
            tuple(self.escapes),
            tuple(dict.fromkeys(self.unseen)),
        )


class Replayer(ABC):
    """The `replay` of a `Side`, given its last recording and three conversions."""

    recording: Recording

    @abstractmethod
    def native(self, value: Array, narrow: str | None, mode: Mode) -> Any:
        """The framework's tensor for `value`, whose float dtype is already right unless it is `narrow`."""

    @abstractmethod
    def array(self, tensor: Any) -> Array:
        """The tensor's value, at least 32 bits wide if it is a float."""

    def pull_back(
        self, function: Callable[[Sequence[Any]], list[Any]], at: list[Any], cotangents: Sequence[Array]
    ) -> tuple[list[Any], list[Any] | None]:
        """`function(at)`, and the gradient for each of `at`; None if the framework has none to give."""
        return function(at), None

    def backward(self, inputs: Inputs, weights: Mapping[str, Array], asked: Backward) -> Gradients | None:
        return None

    def replaying(self, mode: Mode) -> AbstractContextManager[object]:
        """Settings that hold during one replay."""
        return nullcontext()

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        results = []
        for replay in replays:
            mode = Mode(replay.wide, replay.unrounded)
            try:
                with self.replaying(mode):
                    results.append(self._replay(replay, mode))
            except Exception as error:  # Trials feed values that an op may refuse; the engine decides.
                words = f"{type(error).__name__}: {error}"
                results.append(Replayed(error=words, is_refused=not is_out_of_memory(error)))
        return results

    def impose(self, values: Mapping[int, Array]) -> Tape:
        recording, changed, later = self.recording, set(values), []
        nodes = list(recording.nodes)
        for at, node in enumerate(recording.nodes):
            if any(tensor in values for tensor in node.outputs):
                nodes[at] = replace(node, kind="other", inputs=(), outputs=())
            elif not changed.isdisjoint(node.inputs):
                changed.update(node.outputs)
                later.append(at)
        made = tuple(sorted(changed.difference(values)))
        [result] = self.replay([Replay(tuple(later), values, made)])
        if result.error:
            raise XcheckError(f"cannot be run with other dropout masks: {result.error}")
        for tensor, value in (*values.items(), *zip(made, result.values, strict=True)):
            recording.replaced.append(recording.values[tensor])
            recording.values[tensor] = value
        return replace(recording.tape(), nodes=tuple(nodes))

    def _replay(self, replay: Replay, mode: Mode) -> Replayed:
        recording = self.recording
        last_read = {tensor: at for at in replay.nodes for tensor in recording.nodes[at].inputs}
        kept = {*replay.outputs, *replay.wrt}

        def load(tensor: int, computed: Array | None = None) -> Any:
            recorded = recording.values[tensor]
            value = replay.feeds.get(tensor, recorded) if computed is None else computed
            if tensor in replay.offsets:
                value = value + replay.offsets[tensor]
            if is_inexact(recorded):
                dtype = np.promote_types(recorded.dtype, "float64") if mode.wide else recorded.dtype
                value = value.astype(dtype, copy=False)
            return self.native(value, recording.narrow.get(tensor), mode)

        def run(differentiated: Sequence[Any]) -> list[Any]:
            known = dict(zip(replay.wrt, differentiated, strict=True))
            for at in replay.nodes:
                node = recording.nodes[at]
                known |= {tensor: load(tensor) for tensor in node.inputs if tensor not in known}
                results: Sequence[Any] = [known[tensor] for tensor in node.inputs]
                if not (replay.attached and node.kind == "detach"):
                    results = recording.steps[at](results, mode)
                for tensor, result in zip(node.outputs, results, strict=True):
                    if tensor not in replay.feeds:
                        known[tensor] = (
                            load(tensor, self.array(result)) if tensor in replay.offsets else result
                        )
                for tensor in node.inputs:
                    if last_read[tensor] == at and tensor not in kept:
                        known.pop(tensor, None)
            return [known[tensor] if tensor in known else load(tensor) for tensor in replay.outputs]

        if replay.wrt:
            values, gradients = self.pull_back(run, [load(t) for t in replay.wrt], replay.cotangents)
        else:
            values, gradients = run(()), None
        return Replayed(
            tuple(map(self.array, values)),
            None if gradients is None else tuple(map(self.array, gradients)),
            mode.exact,
        )
