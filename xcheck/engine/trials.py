"""Running both sides of a segment on one input, and bringing the results into one layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np

from xcheck.engine.fills import fill_offsets
from xcheck.engine.graph import Graph
from xcheck.engine.measure import DOUBLE_UNIT, FILL, UNIT, broken, is_broken
from xcheck.engine.pair import Pair
from xcheck.engine.probes import REAL, Probe, Witness
from xcheck.engine.runs import Run
from xcheck.engine.segments import Segment, has_scores
from xcheck.engine.sketches import fixed_cotangent, sketch, sketch_of_result, spread
from xcheck.tape.data import Array, is_inexact
from xcheck.tape.protocol import Replay, Replayed
from xcheck.weights.perturbing import is_constant, varied

OUTPUT = "the output"


@dataclass(frozen=True)
class Result:
    """One side's output, and its gradients by the name of what they are taken for."""

    output: Array | None
    gradients: Mapping[str, Array] = field(default_factory=dict)
    exact: bool = True
    error: str | None = None
    is_refused: bool = True
    rounding: float = 0.0
    """The relative error of a baseline's output, which is float32 even where the twin was asked for."""

    def has(self, name: str) -> bool:
        return self.output is not None and (name == OUTPUT or name in self.gradients)

    def of(self, name: str) -> Array:
        assert self.output is not None
        return self.output if name == OUTPUT else self.gradients[name]


@dataclass(frozen=True)
class Request:
    probe: Probe = REAL
    wide: bool = True
    gradients: bool = False
    unrounded: bool = False
    attached: bool = False


class Trials:
    def __init__(self, pair: Pair, segment: Segment, ignored: Array | None = None) -> None:
        """`ignored` marks elements of the output that count as zero on both sides."""
        self.pair, self.segment, self.ignored = pair, segment, ignored
        self.is_double = pair.is_double(segment.ends)
        self.unit = DOUBLE_UNIT if self.is_double else UNIT
        """The rounding of one operation."""
        self.fineness = self.unit / UNIT
        """The factor for a threshold that was set for float32."""
        self._inputs: dict[Probe, tuple[Array, ...]] = {}
        self._results: dict[Request, tuple[Result, Result]] = {}
        self._shaken: dict[object, list[tuple[Result, Result]]] = {}

    @cached_property
    def recorded(self) -> Array:
        """The reference's output."""
        return self._kept(self.pair.reference.graph.values[self.segment.output.reference])

    def inputs(self, probe: Probe) -> tuple[Array, ...]:
        """In the reference's layout."""
        if probe not in self._inputs:
            values = self.pair.reference.graph.values
            self._inputs[probe] = probe.apply({link: values[link.reference] for link in self.segment.inputs})
        return self._inputs[probe]

    def witness(self, probe: Probe) -> Probe:
        """The probe with the values that it has here, for a segment that holds this one."""
        if probe is REAL or isinstance(probe, Witness):
            return probe
        settings = {each.name: getattr(probe, each.name) for each in fields(Probe)}
        inputs = dict(zip(self.segment.inputs, self.inputs(probe), strict=True))
        return Witness(**settings, inputs=inputs, weights=self._weight_feeds(probe))

    def is_sketched(self, probe: Probe, name: str) -> bool:
        """Whether the quantity is known only by a baseline's sketch of it."""
        return self.pair.reference.is_stored and (name != OUTPUT or probe is not REAL)

    @cached_property
    def weights(self) -> tuple[list[str], list[str]]:
        pair, segment = self.pair, self.segment
        return pair.reference.graph.weights_of(segment.reference), pair.port.graph.weights_of(segment.port)

    @cached_property
    def shared_parameters(self) -> tuple[list[str], list[str]]:
        """Those whose gradients can be compared: both sides learn them, and they hold the same values."""
        pair = self.pair
        ours = [name for name in self.weights[1] if pair.port.learns(name) and pair.is_same(name)]
        theirs = [
            name
            for name in self.weights[0]
            if pair.reference.learns(name)
            and (pieces := pair.map.out_of(name))
            and sum(piece.here.size for piece in pieces) >= pair.reference.own[name].value.size
            and all(pair.port.learns(piece.port) and pair.is_same(piece.port) for piece in pieces)
        ]
        return theirs, ours

    @cached_property
    def constants(self) -> tuple[list[str], list[str]]:
        """The learned weights that an initialiser left constant; of the port's, those without a source."""
        reference, port, moves = self.pair.reference, self.pair.port, self.pair.map
        theirs, ours = (
            [n for n in names if n not in run.given or n in moves.origins]
            for run, names in zip((reference, port), self.weights, strict=True)
        )
        theirs = [
            n for n in theirs if reference.own[n].trainable or n in moves.origins or self._is_statistic(n)
        ]
        ours = [name for name in ours if port.own[name].trainable and name not in moves.targets]
        return [n for n in theirs if is_constant(reference.weight(n))], [
            n for n in ours if is_constant(port.weight(n))
        ]

    @property
    def has_gradients(self) -> bool:
        return self.pair.has_gradients and is_inexact(self.recorded) and self.segment.is_closed

    def run(self, *requests: Request) -> list[tuple[Result, Result]]:
        if missing := [request for request in dict.fromkeys(requests) if request not in self._results]:
            found = self.run_on([(request, self.inputs(request.probe)) for request in missing], keep=True)
            self._results.update(zip(missing, found, strict=True))
        return [self._results[request] for request in requests]

    def shaken(self, request: Request, share: float, seed: int = 2) -> list[tuple[Result, Result]]:
        """The results for inputs that are moved by up to this share, one way and the other."""
        if (key := (request, share, seed)) not in self._shaken:
            inputs, draw = self.inputs(request.probe), np.random.default_rng(seed).uniform
            steps = [share * draw(-1, 1, x.shape) for x in inputs]
            moved = (
                [x * (1 + sign * step) for x, step in zip(inputs, steps, strict=True)] for sign in (1, -1)
            )
            self._shaken[key] = self.run_on([(request, list(map(np.asarray, each))) for each in moved])
        return self._shaken[key]

    def run_on(
        self, jobs: Sequence[tuple[Request, Sequence[Array]]], *, keep: bool = False
    ) -> list[tuple[Result, Result]]:
        replays = [self.replays(request, inputs) for request, inputs in jobs]
        keys = [
            (request, replay.nodes, replay.outputs, replay.wrt, *replay.feeds) if keep else object()
            for (request, _), (replay, _) in zip(jobs, replays, strict=True)
        ]
        theirs, ours = self.pair.replay(
            {k: r for k, (r, _) in zip(keys, replays, strict=True)}, [r for _, r in replays]
        )
        return [
            self._results_of(request.probe, replayed)
            for (request, _), *replayed in zip(jobs, theirs, ours, strict=True)
        ]

    def replays(self, request: Request, inputs: Sequence[Array]) -> tuple[Replay, Replay]:
        segment, reference, port = self.segment, self.pair.reference, self.pair.port
        given = list(zip(segment.inputs, inputs, strict=True))
        is_recorded = all(value is reference.graph.values[link.reference] for link, value in given)
        theirs = (
            cut_inside(reference.graph, segment) if is_recorded else {link.reference: x for link, x in given}
        )
        ours = {link.port: link.layout.to_port(value) for link, value in given}
        probe, how = request.probe, (request.wide, request.unrounded)
        weights = self._weight_feeds(probe)
        offsets = self._fill_offsets if probe.amplifies else ({}, {})
        first, second = (
            Replay(nodes, {**fed, **moved}, (end,), *how, attached=request.attached, offsets=added)
            for nodes, fed, moved, end, added in zip(
                segment.nodes, (theirs, ours), weights, segment.ends, offsets, strict=True
            )
        )
        if not (request.gradients and self.has_gradients) or any(offsets):
            return first, second
        # Weights are differentiated once; the probes are about the input.
        parameters = self.shared_parameters if probe.scale == 1 else ([], [])
        wrt = (*(link.reference for link in segment.inputs), *_tensors(reference, parameters[0]))
        port_wrt = (*(link.port for link in segment.inputs), *_tensors(port, parameters[1]))
        cotangent = self.cotangent * self._loudness(probe)
        return (
            replace(first, wrt=wrt, cotangents=(cotangent,)),
            replace(second, wrt=port_wrt, cotangents=(segment.output.layout.to_port(cotangent),)),
        )

    @cached_property
    def cotangent(self) -> Array:
        """Random, so that it tests every direction and needs no backward pass through the whole model."""
        return self._kept(cotangent_for(self.recorded, is_stored=self.pair.reference.is_stored))

    def input_names(self) -> list[str]:
        count = len(self.segment.inputs)
        return ["its input" if count == 1 else f"its input {at + 1} of {count}" for at in range(count)]

    def named(self, gradients: Sequence[Array], side: int, has_weights: bool = True) -> dict[str, Array]:
        """A side's gradients for the inputs and then the shared parameters, in the reference's terms."""
        links, found = self.segment.inputs, {}
        theirs, ours = self.shared_parameters if has_weights else ([], [])
        for name, link, gradient in zip(self.input_names(), links, gradients, strict=False):
            found[name] = link.layout.to_reference(gradient) if side else gradient
            given = self.pair.reference.graph.values[link.reference]
            if self.pair.has_missing_values and not self.pair.reference.is_stored:
                found[name] = np.where(broken(given), 0, found[name])  # A missing value has no slope.
        own = dict(zip((theirs, ours)[side], gradients[len(links) :], strict=True))
        shapes = {name: self.pair.reference.own[name].value.shape for name in theirs}
        found |= {name: self.pair.map.gradient(name, shapes[name], own) for name in theirs} if side else own
        if side and self.pair.reference.is_stored:
            return {name: spread(sketch(value), value.shape) for name, value in found.items()}
        return found

    def _is_statistic(self, name: str) -> bool:
        """Of a norm in the reference."""
        graph = self.pair.reference.graph
        tensor, nodes = graph.tape.weights[name], (graph.nodes[at] for at in self.segment.reference)
        return any(
            n.inputs[r.operand] == tensor and r.name in ("mean", "variance") for n in nodes for r in n.roles
        )

    def _weight_feeds(self, probe: Probe) -> tuple[Mapping[int, Array], ...]:
        if isinstance(probe, Witness) or not probe.changes_weights:
            return getattr(probe, "weights", ({}, {}))
        reference, port, moves = self.pair.reference, self.pair.port, self.pair.map
        ours = [name for name in self.weights[1] if name in moves.targets]
        if probe.varies_constants:
            changed = varied({name: reference.weight(name) for name in self.constants[0]})
            ours = [name for name in ours if changed.keys() & moves.sources(name)]
            moved = {
                n: moves.value(n, lambda source: changed.get(source, reference.weight(source))) for n in ours
            }
            moved |= varied({name: port.weight(name) for name in self.constants[1]})
        else:
            theirs = (name for name in self.weights[0] if name in moves.origins)
            changed = {name: reference.weight(name) * probe.weight_scale for name in theirs}
            moved = {name: port.weight(name) * probe.weight_scale for name in ours}
        return tuple(
            {run.graph.tape.weights[name]: np.asarray(value) for name, value in values.items()}
            for run, values in ((reference, changed), (port, moved))
        )

    @cached_property
    def _fill_offsets(self) -> tuple[dict[int, Array], ...]:
        sides = list(zip((self.pair.reference.graph, self.pair.port.graph), self.segment.nodes, strict=True))
        return (
            tuple(fill_offsets(*side) for side in sides) if any(has_scores(*s) for s in sides) else ({}, {})
        )

    def _loudness(self, probe: Probe) -> float:
        """A gradient that passes through 16 bits would overflow."""
        has_halves = self.pair.reference.graph.tape.narrow or self.pair.port.graph.tape.narrow
        return 1.0 if has_halves else probe.cotangent_scale

    def _kept(self, output: Array) -> Array:
        is_partial = self.ignored is not None and self.ignored.shape == output.shape
        return np.where(self.ignored, output.dtype.type(0), output) if is_partial else output  # type: ignore[arg-type]

    def _results_of(self, probe: Probe, replayed: Sequence[Replayed]) -> tuple[Result, Result]:
        def of(side: int, result: Replayed) -> Result:
            if result.error:
                return Result(None, error=result.error, is_refused=result.is_refused)
            output, gradients = result.values[0], {}
            if result.gradients is not None:
                gradients = self.named(result.gradients, side, has_weights=probe.scale == 1)
            if (loudness := self._loudness(probe)) != 1:
                gradients = {name: value / loudness for name, value in gradients.items()}
            if side:
                output = self.segment.output.layout.to_reference(output)
            if (
                self.is_sketched(probe, OUTPUT)
                and not result.is_sketch
                and output.shape == self.recorded.shape
            ):
                if is_broken(sums := sketch_of_result(output, self.recorded)) and probe.amplifies:
                    return Result(None, error="it overflows")
                output = spread(sums, output.shape)
            rounding = max(result.rounding, default=0.0)
            return Result(self._kept(output), gradients, result.exact, rounding=rounding)

        return of(0, replayed[0]), of(1, replayed[1])


def cut_inside(graph: Graph, segment: Segment) -> dict[int, Array]:
    """The inputs that an op of the segment makes too, beside another result. Unfed, they get no gradient."""
    nodes = set(segment.reference)
    return {
        k.reference: graph.values[k.reference]
        for k in segment.inputs
        if graph.producer.get(k.reference) in nodes
    }


def cotangent_for(output: Array, *, is_stored: bool = False, seed: int = 0) -> Array:
    shape = output.shape
    drawn = (
        fixed_cotangent(shape, seed)
        if is_stored
        else np.random.default_rng(seed).standard_normal(shape, np.float32)
    )
    if output.dtype.kind == "c":
        drawn = drawn + 1j * np.flip(drawn)
    is_masked = ~np.isfinite(output) | (output.real <= -FILL)
    return np.where(is_masked, np.float32(0), drawn)


def _tensors(run: Run, names: Sequence[str]) -> list[int]:
    return [run.graph.tape.weights[name] for name in names]
