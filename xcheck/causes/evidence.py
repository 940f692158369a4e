"""What a rule may know about a region in which the sides differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from xcheck.engine.judge import Outcome
from xcheck.engine.measure import (
    CHAOTIC,
    FAINT,
    FAULT_SCORE,
    distance,
    gaps,
    is_broken,
    norm,
    relative,
    typical,
)
from xcheck.engine.pair import Pair
from xcheck.engine.probes import LARGE, REAL, SMALL
from xcheck.engine.scoring import noise_floor
from xcheck.engine.segments import Segment, has_attention
from xcheck.engine.trials import Request, Result, Trials
from xcheck.tape.data import Array, Node
from xcheck.weights.uses import Kernel, Use

T = TypeVar("T")
Formula: TypeAlias = Callable[..., Array]
"""Takes the region's inputs, in the reference's layout."""

_NOTHING = 1e-12


@dataclass(frozen=True)
class Sample:
    """Both twins on one input. Everything is float64, in the reference's layout."""

    inputs: tuple[Array, ...]
    results: tuple[Result, Result]


class View:
    """One side of the region."""

    def __init__(self, pair: Pair, segment: Segment, index: int) -> None:
        self._pair, self.index = pair, index
        self.run = (pair.reference, pair.port)[index]
        self.graph, self.framework = self.run.graph, self.run.about.framework
        self.positions = (segment.reference, segment.port)[index]
        self.nodes: dict[int, Node] = {at: self.graph.nodes[at] for at in self.positions}
        self.inputs = tuple((link.reference, link.port)[index] for link in segment.inputs)
        self.result = (segment.output.reference, segment.output.port)[index]
        """This and `inputs` are tensors of `graph`."""

    def output(self, sample: Sample) -> Array:
        """Of another shape on the port, if that is the fault."""
        output = sample.results[self.index].output
        assert output is not None
        return output

    def of_kind(self, *kinds: str) -> list[int]:
        """The nodes of these kinds that work on activations."""
        signals = self.graph.signals
        return [at for at, n in self.nodes.items() if n.kind in kinds and not signals.isdisjoint(n.outputs)]

    @cached_property
    def kernels(self) -> list[Kernel]:
        """`kernel.canonical(kernel.value)` is (*spatial, in, out), without spatial axes of size 1."""
        at = self._pair.uses[self.index].kernels_at
        return list(dict.fromkeys(kernel for node in self.positions for kernel in at.get(node, ())))

    def weights(self, role: str) -> list[Use]:
        """The region's other weights in one role: bias, scale, mean, variance or table."""
        names = set(self.graph.weights_of(self.positions))
        found = [u for u in self._pair.uses[self.index].others if u.role.name == role and u.name in names]
        return [use for use in found if use.node in self.nodes] or found

    @cached_property
    def numbers(self) -> list[float]:
        """Every scalar argument and constant: the first guesses for a formula's settings."""
        constants = (
            self.graph.values[t] for t in self.graph.reads(self.positions) if t not in self.graph.data
        )
        found = [*_scalars([node.args for node in self.nodes.values()])]
        found += [float(value.item()) for value in constants if value.size == 1 and value.dtype.kind in "fiu"]
        return list(dict.fromkeys(found))


class Evidence:
    def __init__(self, pair: Pair, region: Segment, outcome: Outcome) -> None:
        self.pair, self.region, self.outcome = pair, region, outcome
        self.trials = Trials(pair, region)
        self.reference, self.port = self.sides = View(pair, region, 0), View(pair, region, 1)
        self.inputs = self.trials.inputs(REAL)
        """The recorded ones; looking at them runs nothing."""
        self._found: dict[Callable[..., Any], Any] = {}
        self._narrow: dict[int, tuple[Result, Result]] = {}

    @cached_property
    def real(self) -> Sample | None:
        """None if a side cannot run."""
        return _sample(self.inputs, self.trials.run(Request())[0])

    @cached_property
    def samples(self) -> list[Sample]:
        """The real input, then small and large ones; empty if a side cannot run."""
        is_masked = any(has_attention(view.graph, view.positions) for view in self.sides)
        is_probed = self.inputs and not self.pair.reference.is_stored
        probes = [REAL, SMALL, *(() if is_masked else (LARGE,))] if is_probed else [REAL]
        if (shown := self.outcome.probe) not in probes and is_probed and not shown.changes_weights:
            probes.insert(1, shown)
        results = self.trials.run(*map(Request, probes))
        found = [_sample(self.trials.inputs(p), result) for p, result in zip(probes, results, strict=True)]
        return [sample for sample in found if sample] if found[0] else []

    def ask(self, *inputs: Array) -> Sample | None:
        """Run both twins on inputs of a rule's own making, in the shapes of `self.inputs`.

        A baseline knows only the real input, so read the inputs from the sample.
        """
        if self.pair.reference.is_stored:
            return self.real
        return _sample(inputs, self.trials.run_on([(Request(), inputs)])[0])

    def once(self, fit: Callable[["Evidence"], T]) -> T:
        """`fit(self)`, computed once for all the rules that share it."""
        if fit not in self._found:
            self._found[fit] = fit(self)
        result: T = self._found[fit]
        return result

    def matches(self, view: View, formula: Formula) -> bool:
        """Whether the side computes this formula to within rounding, on every sample."""
        if self.real is None or not self._fits(view, formula, self.real, 0):
            return False
        return all(self._fits(view, formula, s, at) for at, s in enumerate(self.samples) if at)

    def error_with(self, formula: Formula) -> float:
        """How far the port would be from the reference, were it this formula."""
        assert self.real
        return relative(self.reference.output(self.real), formula(*self.real.inputs))

    def _fits(self, view: View, formula: Formula, sample: Sample, at: int) -> bool:
        actual = view.output(sample)
        if at and is_broken(actual):
            return True
        with np.errstate(all="ignore"):
            gap = distance(actual, fitted := formula(*sample.inputs))
            if self.outcome.is_local and gap < np.inf and not at:  # The norm would let any formula pass.
                sizes = np.maximum(np.abs(actual), typical(actual))
                if np.any(gaps(actual, fitted) > self.outcome.error / 10 * sizes):
                    return False
        result = sample.results[view.index]
        floor = noise_floor(self.trials, actual, exact=result.exact)
        if gap <= FAULT_SCORE * max(floor, min(result.rounding, FAINT) * norm(actual)):
            return True
        if at and gap + norm(actual) < _NOTHING * max(map(norm, sample.inputs)):
            return True  # Far out in a tail, as of a GELU, even float64 results are all rounding.
        if gap > CHAOTIC * norm(actual):
            return False
        if at not in self._narrow:
            [self._narrow[at]] = self.trials.run_on([(Request(wide=False), sample.inputs)])
        narrow = self._narrow[at][view.index].output
        return narrow is not None and gap <= FAULT_SCORE * distance(actual, narrow) < np.inf


def _sample(inputs: tuple[Array, ...], results: tuple[Result, Result]) -> Sample | None:
    if any(result.output is None for result in results):
        return None
    return Sample(tuple(x.astype(np.float64) for x in inputs), results)


def _scalars(tree: Any) -> Iterator[float]:
    if isinstance(tree, dict):
        yield from _scalars(list(tree.values()))
    elif isinstance(tree, list | tuple):
        for child in tree:
            yield from _scalars(child)
    elif isinstance(tree, int | float) and not isinstance(tree, bool):
        yield float(tree)
