"""Gradients that differ where no training depends on them, as inside a frozen teacher."""

from collections.abc import Callable, Collection
from dataclasses import replace

from xcheck.engine.pair import Pair
from xcheck.engine.segments import Segment
from xcheck.engine.tally import Tally, listed
from xcheck.report.data import Finding

Names = tuple[Collection[str], Collection[str]]
"""Weights of each side."""


def without_idle_gradients(
    tally: Tally, pair: Pair, trained: Names, trains_alike: Callable[[], bool]
) -> Tally:
    """`trains_alike` tells whether the step's gradients agree for all `trained` weights."""

    def is_idle(finding: Finding, segment: Segment) -> bool:
        sides = zip((pair.reference.graph, pair.port.graph), segment.ends, trained, strict=True)
        if not any({*graph.weights_of(graph.cone([end]).nodes)} & {*names} for graph, end, names in sides):
            return True
        # A stop acts alike on every input, so one batch speaks for all. A clip or a custom gradient does not.
        return finding.cause == "stop-gradient" and finding.confirmed and trains_alike()

    idle = [(f, s) for f, s in tally.findings if f.phase == "gradient" and s and is_idle(f, s)]
    if not idle:
        return tally
    places = listed(finding.tensor for finding, _ in idle)
    return replace(
        tally,
        findings=[entry for entry in tally.findings if entry not in idle],
        notes=[*tally.notes, f"gradients differ in {places}, but reach no parameter that is trained"],
    )
