"""Two sides of a spec go through the same engine as users' models, with the cuts and the map known."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xcheck.causes.weights import MISSING
from xcheck.engine.judge import judge
from xcheck.engine.layout import Layout
from xcheck.engine.links import Link
from xcheck.engine.measure import FAINT, relative
from xcheck.engine.pair import Pair
from xcheck.engine.probes import REAL, any_sign
from xcheck.engine.profile import profile_of
from xcheck.engine.runs import Run
from xcheck.engine.segments import Cutter, Segment
from xcheck.engine.settling import Judged
from xcheck.engine.tally import Tally, listed
from xcheck.engine.trials import Request, Trials
from xcheck.engine.verdict import tell
from xcheck.errors import Raised
from xcheck.gap.explaining import Asked, Steps, add_attribution, add_gates
from xcheck.report.data import Finding
from xcheck.spec.plan import Layer
from xcheck.spec.program import Program
from xcheck.spec.sides import Builder, course_of, file_of
from xcheck.tape.data import is_float

_CLEARLY_FURTHER, _ROUNDED_CONSTANTS = 10, 1e-8


@dataclass(frozen=True)
class Recorded:
    program: Program
    run: Run
    tensors: dict[str, int]
    """Of the inputs and the layers, by name."""

    @classmethod
    def of(cls, builder: Builder, program: Program) -> "Recorded":
        """Raises `Raised` if the model does."""
        name, plan, built = program.framework, program.plan, builder.build(program)
        run = Run.of(name, built.side, built.inputs, built.weights, is_remote=name != "numpy")
        tape = run.graph.tape
        if tape.failure:
            raise Raised(name, tape.failure)
        inputs = {x: tape.inputs[str(at)] for at, x in enumerate(program.inputs)}
        outputs = {layer.name: t for layer, t in zip(plan.layers, tape.outputs.values(), strict=True)}
        # Later layers read a skipped one as it was given; its output may be a copy.
        return cls(program, run, inputs | {x: tensor for x, tensor in outputs.items() if x not in inputs})

    @property
    def keeps_shapes(self) -> bool:
        values, planned = self.run.graph.values, self.program.plan.values
        return all(values[tensor].shape == planned[name].shape for name, tensor in self.tensors.items())


def compare(builder: Builder, reference: Recorded, port: Recorded, asked: Asked | None = None) -> Tally:
    """Each finding's `tensor` is a layer. The port may hold only some of the layers.

    Without `asked`, there are no gates and no attribution.
    """
    plan, tally = port.program.plan, Tally()
    pair = Pair(reference.run, port.run, builder.weight_map(reference.program, port.program))
    skipped = {*reference.program.skipped, *port.program.skipped}
    layers = {layer.name: layer for layer in plan.layers if layer.name not in skipped}
    links = [
        Link(
            reference.tensors[name],
            tensor,
            Layout.same(plan.values[name].shape),
            "declared" if name in layers else "input",
            name,
        )
        for name, tensor in port.tensors.items()
    ]
    is_whole = not skipped and plan is reference.program.plan
    judged = Judged(
        pair,
        Cutter(reference.run.graph, port.run.graph, links),
        links[-1:] if is_whole else [],
        is_spec=True,
    )
    for segment, outcome in judged.outcomes.items():
        if outcome.state == "agrees" and segment.output.name in port.program.literal and segment.inputs:
            # A layer must be the spec's even on values that the layer before it never gives.
            again = judge(Trials(pair, segment), [REAL, *any_sign()])
            judged.outcomes[segment] = (
                again if again.state == "differs" and not again.is_gradient else outcome
            )
    unmatched = dict(_unmatched_weights(judged, port.program))
    tally.findings += [(finding, segment) for segment, finding in unmatched.items()]
    tell(judged, tally, unmatched)
    if plan is reference.program.plan:  # Not for a layer that is tried alone.
        tally.profile = profile_of(judged, tally, unmatched)

    def of_layer(finding: Finding, segment: Segment | None) -> Finding:
        if segment is None:
            side = port if finding.side == port.run.name else reference
            at = {f"{file_of(finding.side)}:{line}": name for line, name in side.program.layer_at.items()}
            return replace(finding, tensor=next((at[x] for x in finding.lines if x in at), links[-1].name))
        layer = layers[segment.output.name]
        shape, planned = port.run.graph.values[segment.output.port].shape, plan.values[layer.name].shape
        if shape != planned:
            where = f"its shape is {list(shape)}, and the spec's is {list(planned)}"
            finding = replace(finding, where=where, changes_shape=True)
        elif finding.phase == "forward" and reference.run.name != "numpy":
            finding = replace(finding, referee=_referee(builder, reference, layer, Trials(pair, segment)))
        return replace(finding, tensor=layer.name)

    tally.findings = [(of_layer(finding, segment), segment) for finding, segment in tally.findings]
    if asked and is_whole:
        # The passes of a repeat have one line in the case, and so one cause.
        by_line = [(replace(x, lines=(plan.lines[x.tensor],)), segment) for x, segment in tally.findings]
        add_attribution(judged, links[-1:], by_line, tally, asked)
    if asked and asked.gates and plan is reference.program.plan:
        add_gates(judged, tally, asked, _steps(builder, (reference.program, port.program)))
    return tally


def _steps(builder: Builder, programs: Sequence[Program]) -> Steps:
    course = course_of(builder.spec)
    if not (course and all(program.trains and not program.skipped for program in programs)):
        return ()
    return [(builder.trainer(program), course.batch(0)) for program in programs]


def _unmatched_weights(judged: Judged, program: Program) -> Iterator[tuple[Segment, Finding]]:
    """A literal layer's own weights may start as ones and zeros, which no output would show."""
    port = judged.pair.port
    for segment in judged.outcomes:
        layer, used = segment.output.name, port.graph.weights_of(segment.port)
        extra = [
            f"{name.partition('.')[2] or name} {list(port.own[name].value.shape)}"
            for name in used
            if name not in port.given and port.own[name].parameter
        ]
        lacking = [f"{slot} {list(shape)}" for slot, shape in program.unplaced(layer).items()]
        said = [f"has {listed(extra)}, which the spec lacks"] * bool(extra)
        said += [f"lacks the spec's {listed(lacking)}"] * bool(lacking)
        if said:
            summary = f"the port {', and '.join(said)}"
            finding = Finding(
                side=port.name, phase="weights", tensor=layer, cause=MISSING, confirmed=True, summary=summary
            )
            yield segment, finding


def _referee(builder: Builder, reference: Recorded, layer: Layer, trials: Trials) -> str | None:
    """Which side departs from the formula, if the real input shows it."""
    given = (reference.run.graph.values[reference.tensors[name]] for name in layer.inputs)
    formula = builder.formula(layer, tuple(x.astype(float) if is_float(x) else x for x in given))
    [results] = trials.run(Request(REAL))
    runs = trials.pair.reference, trials.pair.port
    gaps = {
        run.name: relative(formula, result.output)
        for run, result in zip(runs, results, strict=True)
        if result.output is not None
    }
    if len(gaps) < 2:
        return None
    right, wrong = sorted(gaps, key=gaps.__getitem__)
    if gaps[right] > FAINT:
        return "both sides depart from the NumPy formula"
    is_clear = gaps[wrong] > _CLEARLY_FURTHER * max(gaps[right], _ROUNDED_CONSTANTS)
    return f"{wrong} departs from the NumPy formula; {right} follows it" if is_clear else None
