"""A side together with its recording."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import TypeVar

import numpy as np

from xcheck.engine.graph import Graph
from xcheck.engine.measure import distance, norm
from xcheck.tape.data import Array, Weight
from xcheck.tape.protocol import About, Inputs, Replay, Replayed, Side

A = TypeVar("A")
B = TypeVar("B")


@dataclass
class Run:
    name: str
    side: Side
    about: About
    own: Mapping[str, Weight]
    """The weights that the model came with."""
    inputs: Inputs
    given: Mapping[str, Array]
    """The weights that replaced them in this run."""
    graph: Graph
    is_remote: bool = False
    memo: dict[object, Replayed] | None = None
    """Replays kept for the next port, where one reference meets several."""
    _outputs: dict[str, dict[str, Array]] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    @classmethod
    def of(cls, name: str, side: Side, inputs: Inputs, given: Mapping[str, Array], is_remote: bool) -> "Run":
        graph = Graph(side.record(inputs, given))
        # Asked after the recording, which builds a lazy model.
        own = side.weights()
        for weight, tensor in graph.tape.weights.items():
            if weight not in given:  # The tape has the same values; one copy is enough.
                own[weight] = replace(own[weight], value=graph.values[tensor])
        return cls(name, side, side.about(), own, inputs, given, graph, is_remote)

    def with_weights(self, given: Mapping[str, Array]) -> "Run":
        """Record again; this run can no longer be replayed."""
        graph = Graph(self.side.record(self.inputs, given))
        return Run(self.name, self.side, self.about, self.own, self.inputs, given, graph, self.is_remote)

    @property
    def is_stored(self) -> bool:
        return self.about.stored

    @property
    def has_own_call(self) -> bool:
        """Whether the user's untouched call computes what the tape holds, so that it can be checked."""
        graph = self.graph
        return not (graph.random_nodes() or graph.tape.imposed or graph.tape.failure)

    def weight(self, name: str) -> Array:
        return self.given[name] if name in self.given else self.own[name].value

    def learns(self, name: str) -> bool:
        """In a model that is frozen as a whole, as for inference, every parameter counts."""
        weight = self.own[name]
        return weight.trainable or (
            weight.parameter and not any(other.trainable for other in self.own.values())
        )

    def replay(self, replay: Replay) -> Replayed:
        return self.side.replay([replay])[0]

    def remembered(self, replays: Mapping[object, Replay]) -> list[Replayed]:
        with self._lock:
            memo = {} if self.memo is None else self.memo
            if missing := [key for key in replays if key not in memo]:
                memo.update(zip(missing, self.side.replay([replays[key] for key in missing]), strict=True))
            return [memo[key] for key in replays]

    # Not cached properties: before Python 3.12 they share one lock, and the sides would take turns.
    def untouched(self) -> dict[str, Array]:
        if "untouched" not in self._outputs:
            self._outputs["untouched"] = self.side.run(self.inputs, self.given)
        return self._outputs["untouched"]

    def twin(self) -> dict[str, Array]:
        """The outputs of the whole model in float64; empty if it cannot run so."""
        if "twin" not in self._outputs:
            outputs = self.graph.tape.outputs
            result = self.replay(Replay(self.graph.live, {}, tuple(outputs.values()), wide=True))
            self._outputs["twin"] = dict(zip(outputs, result.values, strict=False))
            self._outputs["stated"] = dict(zip(outputs, map(np.asarray, result.rounding), strict=False))
        return self._outputs["twin"]

    def error_of(self, name: str, value: Array) -> float:
        """The distance of an output from float64. It must be one of `twin`."""
        twin = self.twin()[name]
        return max(distance(twin, value), float(self._outputs["stated"].get(name, 0)) * norm(twin))


_threads = ThreadPoolExecutor(max_workers=16, thread_name_prefix="xcheck")


def both(first: Callable[[], A], second: Callable[[], B], *, at_once: bool) -> tuple[A, B]:
    """Sides in workers run side by side; the user's live objects stay on the user's thread."""
    if not at_once:
        return first(), second()
    pending = _threads.submit(second)
    try:
        return first(), pending.result()
    except Exception:
        pending.exception()  # The other side must be done with its worker before the next case starts.
        raise


def started(job: Callable[[], A]) -> Future[A]:
    """In a thread of its own, as it may wait for other jobs."""
    thread = ThreadPoolExecutor(1)
    future = thread.submit(job)
    thread.shutdown(wait=False)
    return future


def all_at_once(jobs: Iterable[Callable[[], A]]) -> list[A]:
    futures = [started(job) for job in jobs]
    wait(futures)  # Also after an error: no side may still be using its worker when the next case starts.
    return [future.result() for future in futures]
