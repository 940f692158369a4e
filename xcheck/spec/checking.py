"""Checking a spec. Its sides go through the same engine as users' models, with cuts and map known."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from xcheck.case.data import Spec
from xcheck.causes.failures import RAISES
from xcheck.engine.edges import checked
from xcheck.engine.findings import Tally
from xcheck.engine.layout import Layout
from xcheck.engine.links import Link
from xcheck.engine.measure import FAINT, relative
from xcheck.engine.pair import Pair
from xcheck.engine.probes import REAL
from xcheck.engine.runs import Run
from xcheck.engine.segments import Cutter, Segment
from xcheck.engine.settling import Judged
from xcheck.engine.trials import Request, Trials
from xcheck.engine.verdict import rounding_of, tell
from xcheck.errors import Raised
from xcheck.report.building import build, side_report
from xcheck.report.data import Finding, Report, SideReport
from xcheck.spec.plan import Plan
from xcheck.spec.program import Program, write
from xcheck.spec.sides import Builder, file_of
from xcheck.tape.data import Failure
from xcheck.tape.protocol import Inputs
from xcheck.workers.pool import Pool

if TYPE_CHECKING:
    from xcheck.checks import Wishes

_Literal = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class _Side:
    plan: Plan
    program: Program
    run: Run | None
    failure: Failure | None

    def tensors(self) -> dict[str, int]:
        """Of the inputs and the layers, by name."""
        assert self.run
        tape, names = self.run.graph.tape, [layer.name for layer in self.plan.layers]
        inputs = {name: tape.inputs[str(at)] for at, name in enumerate(self.plan.inputs)}
        return inputs | dict(zip(names, tape.outputs.values(), strict=True))


def check_spec(path: str, spec: Spec, names: Sequence[str], pool: Pool, wishes: "Wishes") -> Report:
    """`names` are the frameworks, the reference first."""
    checker, general = _Checker(spec, names[0], pool, wishes), Tally()
    checked(Inputs((), spec.inputs), general)
    if names[0] != spec.plan.convention:
        general.notes.append(f"the NumPy formulas stand in for {spec.plan.convention}, which was not run")
    threads = ThreadPoolExecutor(len(names))
    reference = threads.submit(checker.reference)
    ports = [threads.submit(checker.port, name, reference) for name in names[1:]]
    threads.shutdown(wait=False)
    for future in ports:
        future.exception()  # No side may still be talking to its worker when the next case starts.
    tallies = [port.result() for port in ports]
    checker.describe(reference.result())
    return build(
        path,
        [general, *tallies],
        {file_of(name): source for name, source in checker.sources.items()},
        reference=names[0],
        sides={name: checker.sides[name] for name in names},
        code={name: checker.sources[name] for name in names} if wishes.show_code else None,
    )


class _Checker:
    def __init__(self, spec: Spec, reference: str, pool: Pool, wishes: "Wishes") -> None:
        self.spec, self.plan, self.name, self.wishes = spec, spec.plan, reference, wishes
        self.builder = Builder(spec, pool)
        self.layers = {layer.name: layer for layer in spec.plan.layers}
        self.sides: dict[str, SideReport] = {}
        self.sources: dict[str, str] = {}

    def reference(self) -> _Side:
        side = self._side(self.name, self.plan, {})
        if side.failure or not side.run:
            raise Raised(self.name, side.failure or Failure(""))
        side.run.memo = {}
        return side

    def port(self, name: str, reference: "Future[_Side]") -> Tally:
        """A literal layer that raises or changes shape gets its finding, and is translated for the rest."""
        literal: dict[str, Mapping[str, Any]] = dict.fromkeys(self.layers if self.wishes.literal else (), {})
        literal |= self.spec.literal.get(name, {})
        tally = Tally()
        side = self._side(name, self.plan, literal)
        shown = side.program
        while broken := self._first_broken(side, name, literal):
            layer, part = broken
            if part.failure:
                tally.findings.append((self._raised(name, layer, part.failure), None))
            else:
                found = self._compare(reference.result(), part, only=layer)
                tally.findings += [(_as_shown(f, name, part.program, shown), s) for f, s in found.findings]
            del literal[layer]
            side = self._side(name, self.plan, literal)
        rest = self._compare(reference.result(), side)
        rest.agreeing -= len({finding.tensor for finding, _ in tally.findings})
        rest.findings = tally.findings + [
            (_as_shown(f, name, side.program, shown), s) for f, s in rest.findings
        ]
        self.describe(side, shown)
        return rest

    def describe(self, side: _Side, shown: Program | None = None) -> None:
        assert side.run
        last = list(side.run.graph.tape.outputs)[-1:]
        self.sides[side.run.name] = side_report(
            side.run, rounding_of(side.run, last) if self.wishes.rounding else None
        )
        self.sources[side.run.name] = (shown or side.program).source

    def _side(self, name: str, plan: Plan, literal: _Literal) -> _Side:
        program = write(plan, name, literal)
        try:
            built = self.builder.build(name, program)
        except Raised as error:
            return _Side(plan, program, None, error.failure)
        run = Run.of(name, built.side, built.inputs, built.weights, is_remote=name != "numpy")
        return _Side(plan, program, run, run.graph.tape.failure)

    def _first_broken(self, side: _Side, name: str, literal: _Literal) -> tuple[str, _Side] | None:
        """The layer, and a side that ends with it."""
        if side.failure is None:
            assert side.run
            values, tensors = side.run.graph.values, side.tensors()
            wrong = (
                x for x in literal if x in tensors and values[tensors[x]].shape != self.plan.values[x].shape
            )
            layer = min(wrong, key=list(self.layers).index, default=None)
            return None if layer is None else (layer, side)
        lines = [
            int(line.rpartition(":")[2]) for line in side.failure.lines if line.startswith(file_of(name))
        ]
        layer = next((side.program.layer_at[line] for line in lines if line in side.program.layer_at), None)
        if layer is not None and (before := self.plan.layers[: list(self.layers).index(layer)]):
            if earlier := self._first_broken(
                self._side(name, replace(self.plan, layers=before), literal), name, literal
            ):
                return earlier
        if layer is None or layer not in literal:
            raise Raised(name, side.failure)
        return layer, side

    def _compare(self, reference: _Side, port: _Side, only: str | None = None) -> Tally:
        assert reference.run and port.run
        pair = Pair(reference.run, port.run, self.builder.weight_map(reference.program, port.program))
        theirs, skipped, tally = (
            reference.tensors(),
            {**reference.program.skipped, **port.program.skipped},
            Tally(),
        )
        links = []
        for name, tensor in port.tensors().items():
            is_judged = name in self.layers and name not in skipped and only in (None, name)
            layout = Layout.same(self.plan.values[name].shape)
            links.append(Link(theirs[name], tensor, layout, "declared" if is_judged else "input", name))
        for side in (reference, port):
            assert side.run
            tally.not_compared += [
                f"{x} in {side.run.name}: {why}" for x, why in side.program.skipped.items()
            ]
        judged = Judged(pair, Cutter(reference.run.graph, port.run.graph, links))
        tell(judged, [] if skipped or only else links[-1:], tally)
        tally.findings = [(self._of_layer(pair, f, s) if s else f, s) for f, s in tally.findings]
        return tally

    def _of_layer(self, pair: Pair, finding: Finding, segment: Segment) -> Finding:
        layer = self.layers[segment.output.name]
        referee = finding.referee or (self._referee(pair, segment) if finding.phase == "forward" else None)
        own = [line for line in finding.lines if line.startswith("<")]
        theirs = tuple(line for line in finding.reference_lines if line.startswith("<"))
        return replace(
            finding,
            tensor=layer.name,
            reference_tensor=layer.name,
            lines=(layer.line, *own),
            reference_lines=theirs,
            referee=referee,
        )

    def _referee(self, pair: Pair, segment: Segment) -> str | None:
        [results] = Trials(pair, segment).run(Request(REAL))
        tensors = {link.name: link.reference for link in segment.inputs}
        layer = self.layers[segment.output.name]
        given = [
            pair.reference.graph.values[tensors[x]] if x in tensors else self.builder.value(x)
            for x in layer.inputs
        ]
        formula = self.builder.formula(
            layer.name, tuple(x.astype(float) if x.dtype.kind == "f" else x for x in given)
        )
        gaps = [relative(formula, result.output) if result.output is not None else 1.0 for result in results]
        right, wrong = (pair.reference, pair.port) if gaps[0] <= gaps[1] else (pair.port, pair.reference)
        if min(gaps) > FAINT:
            return "both sides depart from the NumPy formula"
        return f"{wrong.name} departs from the NumPy formula" + (
            "" if right.name == "numpy" else f"; {right.name} follows it"
        )

    def _raised(self, name: str, layer: str, failure: Failure) -> Finding:
        summary = f"raises {failure.message}"
        fix = "translate this layer; without `literal`, --show-code prints how"
        lines = (self.layers[layer].line,)
        return Finding(
            side=name,
            phase="forward",
            tensor=layer,
            lines=lines,
            cause=RAISES,
            confirmed=True,
            summary=summary,
            fix=fix,
        )


def _as_shown(finding: Finding, name: str, ran: Program, shown: Program) -> Finding:
    """Point into the program that is printed, where a rebuilt one ran."""
    if ran is shown:
        return finding
    rows = ran.source.splitlines()
    numbers = {
        row: f"{file_of(name)}:{number}" for number, row in enumerate(shown.source.splitlines(), start=1)
    }
    moved = (
        numbers.get(rows[int(x.rpartition(":")[2]) - 1]) if x.startswith(file_of(name)) else x
        for x in finding.lines
    )
    return replace(finding, lines=tuple(line for line in moved if line))
