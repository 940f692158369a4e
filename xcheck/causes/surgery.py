"""Running one side of a region with some of its inner tensors replaced.

A rule whose formula covers only a part of the region proves itself so: with that part repaired, or taken
out on both sides, the rest must agree.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from xcheck.causes.evidence import Evidence, Sample, View
from xcheck.engine.graph import Graph
from xcheck.engine.measure import FAULT_SCORE, distance, norm, ratio
from xcheck.engine.scoring import noise_floor
from xcheck.tape.data import Array
from xcheck.tape.protocol import Replay

CLOSE = 2e-6
"""Two float64 results this close differ only by constants that were rounded to float32."""


class Unfit(Exception):
    """The side does not compute the formula."""


@dataclass(frozen=True)
class Twin:
    """One side of the region in float64. Everything is in that side's own layout."""

    view: View
    feeds: Mapping[int, Array]

    def fed(self, feeds: Mapping[int, Array]) -> "Twin":
        return replace(self, feeds={**self.feeds, **feeds})

    def read(self, *tensors: int) -> list[Array]:
        view, graph = self.view, self.view.graph
        nodes = tuple(at for at in graph.cone(tensors, self.feeds).nodes if at in view.nodes)
        touched = {t for at in nodes for t in (*graph.nodes[at].inputs, *graph.nodes[at].outputs)}
        values = {tensor: value for tensor, value in self.feeds.items() if tensor in {*touched, *tensors}}
        if wanted := tuple(t for t in dict.fromkeys(tensors) if t in touched and t not in values):
            result = view.run.replay(Replay(nodes, values, wanted, wide=True))
            if result.error:
                raise Unfit
            values = values | dict(zip(wanted, result.values, strict=True))
        if any(graph.values[tensor].dtype.kind == "c" for tensor in tensors):
            raise Unfit
        return [np.asarray(values.get(tensor, graph.values[tensor]), np.float64) for tensor in tensors]


Twins = tuple[Twin, Twin]


def twins_on(seen: Evidence, inputs: tuple[Array, ...]) -> Twins:
    given = list(zip(seen.region.inputs, inputs, strict=True))
    return (
        Twin(seen.reference, {link.reference: x for link, x in given}),
        Twin(seen.port, {link.port: link.layout.to_port(x) for link, x in given}),
    )


def error_after(
    seen: Evidence, change: Callable[[Twins], Twins], samples: list[Sample] | None = None
) -> float | None:
    """What is left of the error on the first sample, if the change ends it on all. Else None."""
    errors, is_cured = [], False
    for sample in samples or _samples(seen):
        try:
            expected, actual = (t.read(t.view.result)[0] for t in change(twins_on(seen, sample.inputs)))
        except Unfit:
            return None
        gap = distance(expected, seen.region.output.layout.to_reference(actual))
        if not gap <= FAULT_SCORE * noise_floor(seen.trials, expected, exact=False):
            return None
        errors.append(ratio(gap, norm(expected)))
        before = [view.output(sample) for view in seen.sides]
        is_cured |= ratio(distance(*before), norm(before[0])) > max(10 * errors[-1], CLOSE / 4)
    return errors[0] if is_cured else None


def _samples(seen: Evidence) -> Iterator[Sample]:
    """The probes run only once the real input has passed."""
    if seen.real:
        yield seen.real
        yield from seen.samples[1:]


def is_close(expected: Array, actual: Array, *, within: float = CLOSE) -> bool:
    return distance(expected, actual) <= within * norm(expected)


def activations(graph: Graph, at: int) -> list[int]:
    return [tensor for tensor in dict.fromkeys(graph.nodes[at].inputs) if tensor in graph.signals]
