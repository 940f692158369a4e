"""From a live side to a recording: running it, and measuring now what cannot be measured later."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from xcheck.baselines.data import PROBE_ROW, Kept, Measured, Recording, activations_read, mark, pinned
from xcheck.baselines.moves import moves_of
from xcheck.engine import edges
from xcheck.engine.alignment import Alignment
from xcheck.engine.backward import own_cotangent, own_gradients
from xcheck.engine.graph import Graph
from xcheck.engine.layout import Layout
from xcheck.engine.links import MATCH, Link
from xcheck.engine.measure import FAINT, ROUNDING_CREDIT, relative
from xcheck.engine.own_calls import optimised_trail
from xcheck.engine.pair import Pair
from xcheck.engine.probing import probes_to_store
from xcheck.engine.runs import Run
from xcheck.engine.segments import Cutter, Segment
from xcheck.engine.sketches import SUMS, sketch, sketch_of_result
from xcheck.engine.trials import Request, Trials, cotangent_for, cut_inside
from xcheck.errors import XcheckError
from xcheck.sides import Opened
from xcheck.tape.data import Array, is_inexact
from xcheck.tape.protocol import Replay
from xcheck.weights.choices import Rules
from xcheck.weights.pairing import Pairing
from xcheck.weights.uses import Uses

_FEW_OUTPUTS = 2
"""Beyond these, only the last is measured end to end: a spec returns every layer."""


def recording_of(run: Run, opened: Opened) -> Recording:
    graph, untouched = run.graph, _untouched(run)
    if not graph.tape.outputs:
        raise XcheckError(f"the {run.name} returns no tensor")
    wrong = [graph.tape.outputs[name] for name in untouched]
    kept = replace(keep(run), optimised=optimised_trail(run, wrong[0]) if wrong else {})
    weights = {name: replace(weight, value=run.weight(name)) for name, weight in run.own.items()}
    versions = opened.side.versions(run.about.framework)
    parts = opened.label, run.about, versions, opened.layout, run.inputs, weights, kept, untouched
    return Recording(*parts, backward=_backward(run))


def _backward(run: Run) -> dict[int, Array]:
    graph = run.graph
    inputs = [tensor for tensor in graph.tape.inputs.values() if tensor in graph.signals]
    weights = list(filter(run.learns, graph.weights_of(graph.live)))
    ends = [tensor for tensor in graph.ends if is_inexact(graph.values[tensor])]
    if not (run.about.gradients and run.has_own_call and ends and (inputs or weights)):
        return {}
    found = own_gradients(run, ((t, own_cotangent([run], t, is_stored=True)) for t in ends), inputs, weights)
    wrt = *inputs, *(graph.tape.weights[name] for name in weights)
    return dict(zip(wrt, map(sketch, found.values if found else ()), strict=False))


def keep(run: Run, state: Mapping[str, int] | None = None) -> Kept:
    """`state` has the new value of each buffer that a step computes."""
    fixed = replace(run, graph=Graph(pinned(run.graph.tape)))
    graph = fixed.graph
    links = _own_links(fixed)
    cutter = Cutter(graph, graph, links)
    whole = Cutter(graph, graph, [link for link in links if link.how == "input"])
    ends = [link for link in links if link.how == "declared"]
    parts = cutter.segments()
    segments = [*parts, *map(whole.cut, ends if len(ends) <= _FEW_OUTPUTS else ends[-1:])]
    distinct = {(segment.output.reference, segment.reference): segment for segment in segments[::-1]}
    measured = tuple(_measured(fixed, distinct.values(), set(parts)))
    averages = {
        end: (old, twins)
        for old, end in ((graph.tape.weights[name], end) for name, end in (state or {}).items())
        if (twins := _averages(fixed, cutter.cut(_declared(graph, end)), old)) is not None
    }
    return Kept(run.graph.tape, moves_of(run), measured, _roundings(fixed), averages=averages)


def _declared(graph: Graph, tensor: int) -> Link:
    return Link(tensor, tensor, Layout.same(graph.values[tensor].shape), "declared")


def _own_links(run: Run) -> list[Link]:
    """Those that the engine will find between the recording and the same model, unchanged."""
    graph = run.graph
    starts = edges.input_links(run, run, edges.Images())
    alignment = Alignment(graph, dict(enumerate(graph.values)), run, starts, MATCH)
    alignment.match({tensor: graph.values[tensor] for tensor in graph.made_by(graph.live)})
    inner = [k for k in alignment.links if k.how == "input" or k.port not in graph.tape.outputs.values()]
    return [*inner, *(_declared(graph, tensor) for tensor in graph.tape.outputs.values())]


def _measured(run: Run, segments: Iterable[Segment], probed: Container[Segment]) -> Iterator[Measured]:
    graph, uses = run.graph, Uses(run)
    itself = Pair(run, run, Pairing(uses, uses, Rules({}, by_value=True), {}).map)
    for segment in segments:
        nodes, end = segment.reference, segment.output.reference
        value, feeds = graph.values[end], cut_inside(graph, segment)
        inputs = activations_read(graph, nodes, feeds)
        learned = (graph.tape.weights[name] for name in graph.weights_of(nodes) if run.learns(name))
        wrt = (*(link.reference for link in segment.inputs), *learned)
        asked = Replay(nodes, feeds, (end,))
        if wrt and run.about.gradients and is_inexact(value):
            asked = replace(asked, wrt=wrt, cotangents=(cotangent_for(value, is_stored=True),))
        narrow, twin = run.side.replay([asked, replace(asked, wide=True)])
        pairs = list(zip(narrow.gradients or (), twin.gradients or (), strict=False))
        sketches = np.array([list(map(sketch, pair)) for pair in pairs], np.float32).reshape(-1, 2, SUMS)
        rounding = _error(twin.values[0], value) if twin.values else 0.0
        rows = np.array([*_probed(Trials(itself, segment))] if segment in probed else [], np.float32)
        is_exact = twin.exact and not twin.error
        yield Measured(
            end, inputs, rounding, is_exact, wrt[: len(pairs)], sketches, rows.reshape(-1, PROBE_ROW)
        )


def _probed(trials: Trials) -> Iterator[Array]:
    run = trials.pair.reference
    for probe in probes_to_store(trials):
        asked, _ = trials.replays(Request(probe), trials.inputs(probe))
        results = run.side.replay([asked, replace(asked, wide=False)])
        if all(result.values and result.values[0].shape == trials.recorded.shape for result in results):
            twin, narrow = (sketch_of_result(result.values[0], trials.recorded) for result in results)
            if np.isfinite(twin).all():
                yield np.array([*mark(run.graph, asked.feeds), *twin, _error(twin, narrow)])


def _averages(run: Run, segment: Segment, old: int) -> Array | None:
    feeds = {}, *({old: np.full_like(run.graph.values[old], level)} for level in (0, 1))
    results = run.side.replay([Replay(segment.reference, x, segment.ends[:1], wide=True) for x in feeds])
    return np.stack([r.values[0] for r in results]) if all(r.values for r in results) else None


def _roundings(run: Run) -> Array:
    graph, found = run.graph, np.zeros(len(run.graph.values), np.float32)
    tensors = tuple(graph.made_by(graph.live))
    twins = run.replay(Replay(graph.live, {}, tensors, wide=True)).values
    for tensor, twin in zip(tensors, twins, strict=False):
        found[tensor] = _error(twin, graph.values[tensor])
    return found


def _error(twin: Array, value: Array) -> float:
    """To two digits. What rounds to nothing, or overflows, is wholly wrong."""
    error = relative(twin, value)
    return float(f"{error:.1e}") if error < math.inf else 1.0


def _untouched(run: Run) -> dict[str, Array]:
    graph, found = run.graph, {}
    for name, value in ({} if graph.random_nodes() else run.untouched()).items():
        recorded = graph.values[graph.tape.outputs[name]] if name in graph.tape.outputs else value
        if (gap := relative(recorded, value)) > FAINT:
            again = run.side.run(run.inputs, run.given).get(name, recorded)
            if gap > ROUNDING_CREDIT and relative(value, again) > gap / 10:
                raise XcheckError(
                    f"the {run.name} does not repeat itself, so no baseline could hold it\n"
                    "help: draw random numbers with the framework, or from a generator with a fixed seed"
                )
            found[name] = value
    return found
