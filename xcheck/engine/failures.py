"""A port that raises midway is still located."""

from collections.abc import Sequence

from xcheck.causes.failures import RAISES
from xcheck.engine.layout import Layout
from xcheck.engine.links import Link
from xcheck.engine.pair import Pair
from xcheck.engine.refining import first_resized
from xcheck.engine.runs import Run
from xcheck.engine.segments import Segment
from xcheck.report.data import Finding


def last_link(pair: Pair, links: Sequence[Link]) -> Link | None:
    """The op that made the wrong shape, which is usually well before the op that refused it."""
    reference, port = pair.reference.graph, pair.port.graph
    theirs = reference.cone(reference.ends, {link.reference for link in links})
    ours = port.cone(port.ends, {link.port for link in links})
    starts = tuple(link for link in links if link.port in ours.edge)
    end = Link(-1, -1, Layout.same(()), "forced")
    return first_resized(pair, Segment(end, starts, theirs.nodes, ours.nodes, False, frozenset()))


def raised_finding(port: Run) -> Finding:
    failure = port.graph.tape.failure
    assert failure
    return Finding(
        side=port.name,
        phase="forward",
        tensor=failure.path or "the model",
        lines=failure.lines,
        cause=RAISES,
        confirmed=True,
        summary=f"raises {failure.message}",
    )
