"""From two recordings with the same weights to judged segments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from xcheck.engine import edges
from xcheck.engine.alignment import Alignment
from xcheck.engine.edges import Images
from xcheck.engine.failures import last_link, raised_finding
from xcheck.engine.links import MATCH, Link
from xcheck.engine.masks import with_same_masks
from xcheck.engine.pair import Pair
from xcheck.engine.profile import profile_of
from xcheck.engine.refining import inner_links
from xcheck.engine.segments import Cutter, Segment
from xcheck.engine.settling import Judged
from xcheck.engine.tally import Tally
from xcheck.engine.verdict import tell
from xcheck.report.data import Finding
from xcheck.tape.data import Array

_MOST_SPLITS = 3


@dataclass(frozen=True)
class Judgement:
    judged: Judged
    outputs: Sequence[Link]
    masks: Mapping[int, Finding]
    """Dropouts that differ, by the port's node."""

    def tell(self, tally: Tally, explained: Mapping[Segment, Finding]) -> None:
        judged = self.judged
        dropping = {s: self.masks[at] for s in judged.outcomes for at in s.port if at in self.masks}
        tally.findings += [(finding, None) for finding in self.masks.values()]
        explained = {**dropping, **explained}
        tell(judged, tally, explained)
        tally.profile = profile_of(judged, tally, explained)
        if judged.pair.port.graph.tape.failure:
            tally.findings.append((raised_finding(judged.pair.port), None))


def judge_pair(
    pair: Pair, images: Images, outputs: Mapping[str, str], anchors: Mapping[int, Sequence[int]]
) -> Judgement:
    """`outputs` has the port's name for each of the reference's. `anchors` are as for `Alignment.sweep`."""
    masked = with_same_masks(pair)
    pair = masked.pair
    reference, port = pair.reference.graph, pair.port.graph
    starts = edges.input_links(pair.reference, pair.port, images)
    alignment = Alignment(reference, dict(enumerate(reference.values)), pair.port, starts, MATCH)
    alignment.match({tensor: port.values[tensor] for tensor in port.made_by(port.live)})
    alignment.sweep([port.tape.outputs[name] for name in outputs.values()], anchors)
    declared = output_links(pair, images, outputs, alignment.value)
    links = list(alignment.links)
    for link in declared:
        same = [at for at, k in enumerate(links) if (k.reference, k.port) == (link.reference, link.port)]
        at = same[0] if same and links[same[0]].how != "input" else len(links)
        links[at : at + 1] = [link]
    if port.tape.failure and (last := last_link(pair, links)):
        links.append(last)
    judged = Judged(pair, Cutter(reference, port, links), declared)
    for _ in range(_MOST_SPLITS):
        if not (inner := inner_links(judged, anchors)):
            break
        links = [each for link in links for each in (*inner.get(link, ()), link)]
        judged = Judged(pair, Cutter(reference, port, links), declared, judged)
    return Judgement(judged, declared, masked.faults)


def output_links(
    pair: Pair, images: Images, outputs: Mapping[str, str], value: Callable[[int], Array]
) -> list[Link]:
    return [edges.output_link(pair.reference, pair.port, names, images, value) for names in outputs.items()]
