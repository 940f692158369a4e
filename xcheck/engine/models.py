"""Comparing two models of which nothing is known in advance."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from xcheck.causes.registry import Diagnosis
from xcheck.causes.weights import NOT_LOADED
from xcheck.engine import edges
from xcheck.engine.edges import Images
from xcheck.engine.judging import judge_pair, output_links
from xcheck.engine.measure import FAINT, relative
from xcheck.engine.pair import Pair
from xcheck.engine.runs import Run, both
from xcheck.engine.settling import Judged
from xcheck.engine.tally import Tally, listed
from xcheck.errors import Raised, XcheckError
from xcheck.precision import widening
from xcheck.tape.data import Array
from xcheck.tape.protocol import Inputs, Side
from xcheck.tape.trees import input_arrays
from xcheck.weights import checks, names
from xcheck.weights.choices import Rules
from xcheck.weights.choosing import better_picks
from xcheck.weights.contradictions import contradictions, misordered
from xcheck.weights.pairing import Pairing, same_elements
from xcheck.weights.perturbing import constant_weights, perturbed
from xcheck.weights.uses import Uses

_MOST_RESTARTS = 16


@dataclass(frozen=True)
class Options:
    copy: bool = False
    pinned: Mapping[str, str] = field(default_factory=dict)
    layouts: tuple[str | None, str | None] = (None, None)
    is_remote: bool = False
    stated: tuple[bool, bool] = (False, False)
    """Whether the user has said that the side runs in 16 bits."""


class Comparison:
    """After `run`, `tally` has the result, and the other attributes describe the last attempt."""

    def __init__(
        self, sides: tuple[Side, Side], inputs: Inputs, options: Options, given: Mapping[str, Array]
    ) -> None:
        """`given` replaces weights of the reference."""
        self.options, self.given, self.tally = options, given, Tally()
        self.is_copied = options.copy
        inputs = edges.checked(inputs, self.tally)
        runs = self._record(sides, inputs)
        if any(run.graph.tape.failure for run in runs) and (narrow := edges.in_float32(inputs)):
            runs = self._record(sides, narrow)
        takes_halves = any(array.dtype == np.float16 for array in input_arrays(inputs).values())
        stated = [is_stated or takes_halves for is_stated in options.stated]
        if moved := [name for name, x in input_arrays(inputs).items() if not self.images.of(x).is_same]:
            order = "first" if self.images.to_first else "last"
            self.tally.notes.append(f"the port was given input {listed(moved)} channels-{order}")
        (self.reference, theirs), (self.port, ours) = widening.widened(runs, stated)
        self.shipped = theirs, ours
        for run in (self.reference, self.port):
            self._check_set_up(run)
        self.rules = Rules(options.pinned, by_value=not options.copy)
        if not options.copy and (theirs.held or ours.held) and not self.reference.is_stored:
            self._undo_rounding_of_weights()
        if not options.copy and not self.port.graph.tape.failure:
            # Now, before the tapes are read into memory: an optimising runtime needs much of its own.
            both(self.reference.untouched, self.port.untouched, at_once=options.is_remote)
        self.outputs = edges.output_names(self.reference, self.port, self.tally)
        self._pair({})

    def run(self) -> Tally:
        tally = self.tally
        if not self.is_copied and self._is_unloaded():
            fix = "load the converted weights in the port, or give `weights: copy` to check only the code"
            diagnosis = Diagnosis(summary="none of the port's weights are the reference's", fix=fix)
            first = self.pairing.pairs[0][0].name
            tally.findings.append((checks.weight_finding(self.port, first, NOT_LOADED, diagnosis), None))
            tally.notes.append("the reference's weights were copied into the port for the rest of the check")
            self.is_copied, self.rules = True, replace(self.rules, by_value=False)
            self._pair({})
        self.judged = judged = self._judge_copy() if self.is_copied else self._judge_kept()
        lone = checks.missing(judged, copied=self.is_copied)
        if lone and (doubt := checks.unpaired_alike(self.pair)):
            tally.doubts.append(doubt)
        else:
            tally.findings += [(finding, segment) for segment, finding in lone.items()]
        if self.pair.has_gradients and (frozen := checks.frozen_on_one_side(self.pair)):
            tally.not_compared.append(f"gradients for {listed(frozen)}, which only one side trains")
        self._judgement.tell(tally, lone)
        widening.excuse_stored_roundings(self.pair, self.shipped, tally)
        return tally

    def _record(self, sides: tuple[Side, Side], inputs: Inputs) -> tuple[Run, Run]:
        self.images = Images.between((sides[0].about(), sides[1].about()), self.options.layouts, inputs)
        return both(
            lambda: Run.of("reference", sides[0], inputs, self.given, self.options.is_remote),
            lambda: self._record_port(sides[1], inputs),
            at_once=self.options.is_remote,
        )

    def _record_port(self, side: Side, inputs: Inputs) -> Run:
        def record(images: Images) -> Run:
            return Run.of("port", side, images.for_port(inputs), {}, self.options.is_remote)

        port = record(self.images)
        moved = [name for name, x in input_arrays(inputs).items() if not self.images.of(x).is_same]
        if moved and port.graph.tape.failure and not any(self.options.layouts):
            # Some models take images as their framework usually does not.
            if not (plain := record(Images())).graph.tape.failure:
                self.images = Images()
                return plain
            port = record(self.images)
        return port

    def _check_set_up(self, run: Run) -> None:
        graph = run.graph
        if (failure := graph.tape.failure) and (run is self.reference or not graph.live):
            raise Raised(f"the {run.name}", failure)
        draws = graph.random_nodes()
        if run.about.training:
            self.tally.warnings.append(f"the {run.name} was left in training mode")
        elif draws:
            place = next(iter(draws[0].lines), draws[0].path)
            self.tally.warnings.append(
                f"the {run.name} does not repeat itself: it draws random numbers at {place}"
            )
        for name in self.options.pinned if run is self.port else self.options.pinned.values():
            if not any(names.is_within(weight, name) for weight in run.own):
                raise XcheckError(
                    f"`map` names {name}, which the {run.name} lacks\nhelp: it has {listed(run.own)}"
                )

    def _undo_rounding_of_weights(self) -> None:
        """A rounded copy of a weight is a cost of the precision, and no fault of the converter."""
        reference, port = self.reference, self.port
        self.reference, self.port = (widening.coarsened(run, self.shipped) for run in (reference, port))
        self._pair({})
        copies = widening.rounded_copies(self.pair, reference, self.shipped)
        self.reference, self.port = reference.with_weights(reference.given), port.with_weights(copies)

    def _pair(self, picks: Mapping[str, int]) -> None:
        self.pairing = Pairing(Uses(self.reference), Uses(self.port), self.rules, picks)
        self.pair = Pair(self.reference, self.port, self.pairing.map)

    def _is_unloaded(self) -> bool:
        pairs = self.pairing.pairs
        if not pairs or any(same_elements(ours.value, theirs.value) for ours, theirs in pairs):
            return False
        if len(constant_weights(self.pairing)) == len(self.reference.own):
            return False
        links = output_links(self.pair, self.images, self.outputs, self.port.graph.values.__getitem__)
        values = self.reference.graph.values, self.port.graph.values
        gaps = [relative(values[0][k.reference], k.layout.to_reference(values[1][k.port])) for k in links]
        return not gaps or min(gaps) > 1e3 * FAINT

    def _judge_kept(self) -> Judged:
        judged = self._judge()
        for _ in range(_MOST_RESTARTS):
            pair, wrong = self.pair, checks.misloaded(judged)
            # The converter may have put the right values where the code does not expect them.
            if not wrong and (picks := better_picks(judged, self.pairing)):
                other = Pairing(self.pairing.reference, self.pairing.port, self.rules, picks)
                pair = Pair(self.reference, self.port, other.map)
                wrong = {n: True for n in pair.map.targets if self.pair.is_same(n) and not pair.is_same(n)}
            if not wrong:
                break
            self.tally.findings += [(checks.loading_finding(pair, *item), None) for item in wrong.items()]
            self.port = self.port.with_weights({**self.port.given, **{n: pair.mapped(n) for n in wrong}})
            self._pair({})
            judged = self._judge()
        if constant := constant_weights(self.pairing):
            self.tally.notes.append(
                f"the test is weak: {listed(constant)} still hold their initial constants"
            )
        if self.pair.has_gradients:
            used = self.port.graph.weights_of(self.port.graph.live)
            if own := [
                name for name in used if self.port.own[name].trainable and not self.pair.is_same(name)
            ]:
                self.tally.not_compared.append(
                    f"gradients for {listed(own)}, which hold other values in the port"
                )
        return judged

    def _judge_copy(self) -> Judged:
        """Where the names contradict the map that fits best, their own map must fit as well."""
        varied = {**perturbed(self.pairing), **self.reference.given}
        judged, rules = self._search_map(varied), self.rules
        for fused, parts in misordered(self.pairing):
            words = f"the sides agree only if {fused} holds {', '.join(parts)} in this order"
            self.tally.doubts.append(f"against its name, {words}; if so, pair them in `map`")
        if not (wanted := contradictions(self.pairing)):
            return judged
        found = {name: self.pair.map.sources(name) for name in wanted}
        self.rules = replace(rules, pinned={**rules.pinned, **wanted})
        self._pair({})
        named = self._search_map(varied)
        if len(named.failing()) <= len(judged.failing()) and wanted.keys() <= self.pair.map.targets.keys():
            return named
        self.rules = rules
        self._pair({})
        pins = ", ".join(f"{name}: {sources[0]}" for name, sources in found.items() if sources)
        crossed = listed(f"the port's {name} is the reference's {listed(found[name])}" for name in wanted)
        self.tally.doubts.append(
            f"against their names, the sides agree only if {crossed}; if so, give `map: {{{pins}}}`"
        )
        return self._search_map(varied)

    def _search_map(self, varied: Mapping[str, Array]) -> Judged:
        picks: Mapping[str, int] = {}
        for _ in range(_MOST_RESTARTS):
            moves = self.pairing.map
            values = {name: varied.get(name, weight.value) for name, weight in self.reference.own.items()}
            given = {
                n: moves.value(n, values.__getitem__).astype(self.port.own[n].value.dtype, copy=False)
                for n in moves.targets
            }
            is_fresh = varied.keys() == self.reference.given.keys()
            self.reference, self.port = both(
                lambda: self.reference if is_fresh else self.reference.with_weights(varied),  # noqa: B023
                lambda: self.port.with_weights(given) if given else self.port,  # noqa: B023
                at_once=self.options.is_remote,
            )
            self._pair(picks)
            self.pair.map = moves  # The same, and already worked out.
            judged = self._judge()
            if (better := better_picks(judged, self.pairing)) is None:
                break
            self._pair(picks := better)
        return judged

    def _judge(self) -> Judged:
        self._judgement = judge_pair(self.pair, self.images, self.outputs, self.pairing.anchors)
        return self._judgement.judged
