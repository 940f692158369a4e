"""Writing the reference's weights as a checkpoint for the port, which is kept only if it works."""

from collections.abc import Mapping

import numpy as np

from xcheck.engine.judging import output_links
from xcheck.engine.measure import FAINT, ROUNDING_CREDIT, relative
from xcheck.engine.models import Comparison
from xcheck.engine.pair import Pair
from xcheck.engine.runs import both
from xcheck.engine.tally import listed
from xcheck.errors import XcheckError
from xcheck.outputs.kinds import seal
from xcheck.outputs.writing import Output
from xcheck.precision.halves import rounded
from xcheck.tape.data import Array


def export(comparison: Comparison, output: Output, *, sides_agree: bool) -> str:
    """Returns a note for the report. It records the sides again, so their tapes can no longer be replayed."""
    pair, refusal = comparison.pair, f"{str(output.path)!r} was not written"
    # The reference's real weights, not the varied ones that were compared.
    theirs = {name: weight.value for name, weight in pair.reference.own.items()} | dict(comparison.given)
    ours = {name: pair.map.value(name, theirs.__getitem__) for name in pair.map.targets}
    with output.staged() as path:
        exported = pair.port.side.export(ours, path)
        held = comparison.shipped[1].held
        if lost := [n for n, x in ours.items() if not _holds(exported.loaded[n], rounded(x, held.get(n)))]:
            raise XcheckError(f"{refusal}: loading it would not set the port's {listed(lost)}")
        can_run = sides_agree and not any(run.graph.random_nodes() for run in (pair.reference, pair.port))
        # A 16-bit port was judged in float32, so it gets the values that its checkpoint has rounded.
        loaded = dict(exported.loaded) | {name: x for name, x in ours.items() if name in held}
        if can_run and not (gap := _gap(comparison, theirs, loaded)) <= ROUNDING_CREDIT:
            raise XcheckError(
                f"{refusal}: with it, the port's output is {gap:.2g} from the reference's\n"
                "help: the port needs more than a rearranged copy of the weights; write a converter"
            )
        for file in path.parent.iterdir():
            seal(file)
    checked = "it then gives the reference's output" if can_run else "its output with them is not checked"
    code = exported.code.replace(f"{path.parent.name}/", "")
    return f"the reference's weights were written for the port, and {checked}; load them with: {code}"


def _holds(loaded: Array, wanted: Array) -> bool:
    """A table that the port computes itself need not come from the file, and may round differently."""
    return np.allclose(loaded, wanted, FAINT, 0, equal_nan=True)


def _gap(comparison: Comparison, theirs: Mapping[str, Array], ours: Mapping[str, Array]) -> float:
    """The largest relative error among the outputs, with these weights."""
    old = comparison.pair
    reference, port = both(
        lambda: old.reference.with_weights(theirs),
        lambda: old.port.with_weights(ours),
        at_once=comparison.options.is_remote,
    )
    if reference.graph.tape.failure or port.graph.tape.failure:
        return np.inf
    expected, actual = reference.graph.values, port.graph.values
    pair = Pair(reference, port, old.map)
    links = output_links(pair, comparison.images, comparison.outputs, actual.__getitem__)
    return max(relative(expected[k.reference], k.layout.to_reference(actual[k.port])) for k in links)
