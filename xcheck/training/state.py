"""The buffers that a step computes from its batch, judged on the reference's activations."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from xcheck.causes.registry import Diagnosis
from xcheck.causes.statistics import NORM_MOMENTUM, Average, other_count, other_momentum
from xcheck.engine.graph import Graph
from xcheck.engine.layout import Layout
from xcheck.engine.links import Link
from xcheck.engine.measure import FAULT_SCORE, UNIT, distance, norm, ratio, relative
from xcheck.engine.places import Place, place_of
from xcheck.engine.probes import REAL
from xcheck.engine.settling import Judged
from xcheck.engine.tally import Tally
from xcheck.engine.trials import Request, Trials
from xcheck.report.data import Finding
from xcheck.tape.data import Array
from xcheck.training.taped import Taped

_Cause = tuple[str | None, Diagnosis, float | None]
"""With its own error, if that is not the buffer's."""


def judge_buffers(judged: Judged, reference: Taped, port: Taped, *, is_tainted: bool) -> Tally:
    """After a forward fault only the momentum is judged, which does not depend on the activations."""
    pair, found = judged.pair, Tally()
    for name in pair.map.targets:
        sources = pair.map.sources(name)
        ends = reference.state.get(sources[0]) if len(sources) == 1 else None, port.state.get(name)
        if ends[0] is not None and ends[1] is not None:
            buffer = _Buffer(judged, (sources[0], name), (ends[0], ends[1]))
            theirs, ours = (result.output for result in buffer.trials.run(Request())[0])
            if theirs is not None and ours is not None:
                found.findings += [(each, None) for each in buffer.findings((theirs, ours), is_tainted)]
            elif not is_tainted:
                found.doubts.append(
                    f"the new value of {name} in {pair.port.name} could not be computed again"
                )
    return found


class _Buffer:
    def __init__(self, judged: Judged, names: tuple[str, str], ends: tuple[int, int]) -> None:
        self.pair, self.names, self.ends = judged.pair, names, ends
        self.runs = self.pair.reference, self.pair.port
        shapes = [run.graph.values[end].shape for run, end in zip(self.runs, ends, strict=True)]
        self.layout = Layout(shapes[0], shapes[1], (int(np.prod(shapes[0])),), (0,))
        self.trials = Trials(self.pair, judged.cutter.cut(Link(*ends, self.layout, "declared")))

    def findings(self, twins: tuple[Array, Array], is_tainted: bool) -> Iterator[Finding]:
        old = self.runs[0].weight(self.names[0]).reshape(twins[0].shape)
        gap, size = distance(twins[0], twins[1]), norm(twins[0])
        if gap <= FAULT_SCORE * UNIT * size:
            return
        theirs, ours = (self._average(side, old, twin) for side, twin in enumerate(twins))
        # A momentum that was rounded to float32 weighs the batch's statistic a unit off.
        noise = UNIT * (size + (norm(theirs.statistic) if theirs else 0))
        for twin, result in zip(twins, self.trials.run(Request(wide=False))[0], strict=True):
            noise = max(noise, 0 if result.output is None else distance(twin, result.output))
        if gap <= FAULT_SCORE * noise < np.inf:
            return
        found = self._causes(theirs, ours, old.size, is_tainted) if theirs and ours else []
        if not (found or is_tainted):
            summary = "the activations agree, and the value that is stored from them does not"
            found = [(None, Diagnosis(summary=summary, fix=None, confirmed=False), None)]
        places = [self._place(side) for side in (0, 1)]
        for cause, diagnosis, error in found:
            yield Finding(
                side=self.runs[1].name,
                phase="state",
                tensor=self.names[1],
                lines=places[1].lines,
                cause=cause,
                confirmed=diagnosis.confirmed,
                fix=diagnosis.fix,
                summary=diagnosis.summary,
                reference_tensor=self.names[0],
                reference_lines=places[0].lines,
                error=error or ratio(gap, size),
                rounding=ratio(noise, size),
            )

    def _causes(self, theirs: Average, ours: Average, channels: int, is_tainted: bool) -> list[_Cause]:
        framework, found = self.runs[1].about.framework, list[_Cause]()
        if momentum := other_momentum(theirs, ours, framework):
            found.append((NORM_MOMENTUM, momentum, None))
        if not is_tainted and (count := other_count(theirs, ours, framework, self._counts(channels))):
            found.append(("norm-variance", count, relative(theirs.statistic, ours.statistic)))
        return found

    def _average(self, side: int, old: Array, new: Array) -> Average | None:
        run, asked = self.runs[side], self.trials.replays(Request(), self.trials.inputs(REAL))[side]
        tensor = run.graph.tape.weights[self.names[side]]
        levels = (np.full_like(run.graph.values[tensor], level) for level in (0, 1))
        results = run.side.replay([replace(asked, feeds={**asked.feeds, tensor: x}) for x in levels])
        if not all(result.values for result in results):
            return None
        return Average.fit(old, new, *(result.values[0].reshape(new.shape) for result in results))

    def _counts(self, channels: int) -> set[int]:
        graph = self.runs[1].graph
        near = graph.cone([self.ends[1]]).nodes[-24:]
        return {graph.values[t].size // channels for at in near for t in graph.nodes[at].inputs}

    def _place(self, side: int) -> Place:
        graph, end = self.runs[side].graph, self.ends[side]
        return place_of(graph, _own_nodes(graph, end, self.trials.segment.nodes[side]), end)


def _own_nodes(graph: Graph, end: int, nodes: tuple[int, ...]) -> list[int]:
    path = graph.nodes[graph.producer[graph.root(end)]].path
    return [at for at in nodes if graph.nodes[at].path == path]
