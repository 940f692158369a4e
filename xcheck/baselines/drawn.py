"""Was a value that differs from its recording drawn at random? Only then may the stored one stand in.

The evidence, from the strongest: today's value is the stored one scaled or moved; a second build draws
it anew; it lies in a checkpoint; statistics; and what became of the other values of its kind.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import islice
from typing import Literal

import numpy as np

from xcheck.baselines import noise
from xcheck.baselines.checkpoints import Files, holder_of
from xcheck.tape.data import Array, is_float

_ROUNDING, _WIDE_ROUNDING = 1e-5, 1e-12
"""Of each element, in 32 and 64 bits: another CPU or kernel may compute a table this differently."""
_PERHAPS_ROUNDING = 1e-4
"""Of the largest element."""
_SUSPECT = 3.5
"""A score of all weights together that chance reaches for fewer than 1 in 100 new random streams."""
_CONTROL = 4
"""A score counts if it is this many times that of two builds today."""
_MOST_BUILDS = 4
"""A few labels may come out the same by chance, so they are drawn this often."""
_POOLED = 4096
"""Smaller arrays are also tested as one."""
_SEARCHED = 4
"""How many arrays are looked for in files."""


@dataclass(frozen=True)
class Difference:
    kind: Literal["drawn", "changed", "unsure"]
    words: str = ""
    """What follows the value's name in a sentence."""
    by_pattern: bool = False
    """Only a pattern speaks against a draw. Random data may have one, as padded sequences do."""


_DRAWN = Difference("drawn")


@dataclass
class Values:
    """Named arrays of one kind, such as a model's parameters."""

    stored: Mapping[str, Array]
    today: Mapping[str, Array]
    rebuild: Callable[[int], Mapping[str, Array]] = lambda _: {}
    """Today's in each further build, if they can be made again."""
    files: Callable[[], Files] = Files
    """Those from which they may be loaded."""
    repeated: Collection[str] | None = None
    """The names that two builds agreed on, when they were recorded, if that is known."""
    steady: Mapping[str, Array] = field(default_factory=dict)
    """Other values of the same model that have not changed."""
    is_data: bool = False
    """Inputs and targets, which are drawn in more ways than weights are."""
    is_stream_new: bool = False
    """Other values of the same code have shown that its seed now draws other numbers."""

    def differences(self) -> dict[str, Difference]:
        names = [name for name, then in self.stored.items() if not is_same(then, self.today[name])]
        found = {name: self._alone(name) for name in names}
        if drawn := [name for name in names if found[name] is _DRAWN]:
            same = {name: x for name, x in self.stored.items() if name not in found}
            found |= self._together(drawn, {**same, **self.steady})
        if self.is_data and (self.is_stream_new or _DRAWN in found.values()):
            found |= {name: replace(x, kind="unsure") for name, x in found.items() if x.by_pattern}
        return found

    def shows_new_stream(self, found: Mapping[str, Difference]) -> bool:
        """Whether some of these `differences` are new draws that a second build repeats."""
        drawn = [name for name, each in found.items() if each is _DRAWN]
        return any(name in self._build(0) and self._redrawn(name) is None for name in drawn)

    def _redrawn(self, name: str) -> Array | None:
        """Its value in another build, if that differs: it is then drawn without a seed."""
        now = self.today[name]
        builds = range(_MOST_BUILDS if self.is_data and _is_few_labels(now) else 1)
        values = (self._build(at).get(name, now) for at in builds)
        return next((x for x in values if not is_same(now, x)), None)

    @cached_property
    def _build(self) -> Callable[[int], Mapping[str, Array]]:
        return cache(self.rebuild)

    def _alone(self, name: str) -> Difference:
        then, now = self.stored[name], self.today[name]
        if _family(then) != _family(now):
            return Difference("changed", f"is {now.dtype}, and was {then.dtype}")
        if then.shape != now.shape:
            is_ragged = (again := self._redrawn(name)) is not None and again.shape != now.shape
            return (
                _DRAWN if is_ragged else Difference("changed", f"has shape {now.shape}, and had {then.shape}")
            )
        if not np.array_equal(np.isfinite(then), np.isfinite(now)):
            return Difference("changed", "has NaN or infinity in other places")
        then, now = _finite(then), _finite(now)
        if is_float(then) and np.abs(then - now).max() <= _PERHAPS_ROUNDING * np.abs(then).max():
            return Difference("unsure", "differs by little more than rounding would explain")
        if (again := self._redrawn(name)) is not None:
            again = _finite(again) if again.shape == self.today[name].shape else now
            return _against_two_draws(*map(noise.sample, (then, now, again)))
        others = (n for n, x in self.stored.items() if x.shape == now.shape and _is_copy(x, now))
        if other := next(others, None):
            return Difference("changed", f"holds the values that {other} had")
        if (found := _against_one_draw(then, now)) is _DRAWN and not self.is_data and is_float(now):
            is_whole = noise.is_discrete(noise.sample(now))  # No initialiser draws such floats.
            return _changed("is", noise.sample(then), noise.sample(now)) if is_whole else found
        return found

    def _together(self, drawn: list[str], same: Mapping[str, Array]) -> dict[str, Difference]:
        """Each of `drawn` could be a new draw. Is that still so beside the others?"""
        alike = sorted((n for n in drawn if self.stored[n].shape == self.today[n].shape), key=self._size)
        seeded = [name for name in alike if self._redrawn(name) is None]
        fixed = [name for name in alike if self.repeated is None or name in self.repeated]
        loaded = self._loaded(fixed[::-1], seeded)
        score = 0.0 if self.is_data else _pooled_distance([(self.stored[n], self.today[n]) for n in alike])
        if score > noise.LIMIT:
            return dict.fromkeys(alike, Difference("changed", "and other weights have another distribution"))
        if loaded:
            return loaded
        if score > _SUSPECT and self.repeated and fixed:
            words = "and other weights are unlikely to be new draws of the stored ones; were they loaded?"
            return dict.fromkeys(fixed, Difference("unsure", words))
        words = "is now drawn without a seed, and was the same in every build; was it loaded?"
        found = {
            n: Difference("unsure", words) for n in alike if n not in seeded and n in (self.repeated or ())
        }
        kept = {name: x for name, x in same.items() if seeded and _is_noise(x)}
        if kept and not any(holder_of(x, self._files.named) for x in islice(kept.values(), _SEARCHED)):
            return found | {name: self._beside(name, kept) for name in seeded}
        if not self.is_stream_new and sum(map(self._size, seeded)) < noise.ENOUGH:
            found |= dict.fromkeys(
                seeded, Difference("unsure", "differs, and is too small to tell a draw by")
            )
        return found

    def _loaded(self, names: list[str], seeded: list[str]) -> dict[str, Difference]:
        for name in names[:_SEARCHED]:
            if file := holder_of(self.stored[name], [*self._files.named, *self._files.nearby]):
                words = f"no longer holds the values in {file.name}, as the baseline's did"
                found = Difference("changed" if file in self._files.named else "unsure", words)
                return {other: found for other in names if holder_of(self.stored[other], [file])}
            if name in seeded and (file := holder_of(self.today[name], self._files.named)):
                return {name: Difference("unsure", f"holds values in {file.name} that the baseline lacks")}
        return {}

    def _beside(self, name: str, kept: Mapping[str, Array]) -> Difference:
        """`kept` look drawn and are as they were, so their random stream has not changed."""
        now = noise.sample(self.today[name])
        twins = (other for other, x in kept.items() if noise.distance(noise.sample(x), now) < noise.LIMIT)
        if twin := next(twins, None):
            return Difference("changed", f"has other values, though the stream that drew {twin} is the same")
        return Difference(
            "unsure", f"could be a new draw, but {next(iter(kept))} looks drawn and is the same"
        )

    @cached_property
    def _files(self) -> Files:
        return self.files()

    def _size(self, name: str) -> int:
        return self.today[name].size


def is_same(then: Array, now: Array) -> bool:
    if then.shape != now.shape or _family(then) != _family(now):
        return False
    if np.array_equal(then, now):
        return True
    if then.dtype.kind not in "fc":
        return False
    typical = float(np.median(np.abs(_finite(noise.sample(then)))))
    rounding = _WIDE_ROUNDING if min(np.finfo(x.dtype).bits for x in (then, now)) == 64 else _ROUNDING
    return np.allclose(now, then, rounding, rounding / 10 * min(typical, 1), equal_nan=True)


def _against_one_draw(stored: Array, today: Array) -> Difference:
    then, now = noise.sample(stored), noise.sample(today)
    if not (_is_few_labels(stored) and _is_few_labels(today)):
        if words := _relation(stored, today):
            return Difference("changed", words)
        if noise.is_typed_in(then) or noise.is_typed_in(now):
            return _changed("is", then, now)
    if noise.distance(then, now) > noise.LIMIT:
        found = _changed("has another distribution:", then, now)
        return replace(found, by_pattern=not (noise.is_plain(then) or noise.is_plain(now)))
    if abs(noise.correlation(then, now)) > noise.LIMIT or max(map(noise.pattern, (then, now))) > noise.LIMIT:
        where = f"{np.count_nonzero(stored != today):,} of {today.size:,} places"
        gap = np.abs(stored.astype(float) - today).max()
        return Difference("changed", f"differs in {where}, by up to {gap:.3g}, and not as noise would", True)
    return _DRAWN


def _against_two_draws(then: Array, now: Array, again: Array) -> Difference:
    """Today's is unseeded. Its two draws show how far apart chance puts them, whatever pattern they share."""
    if noise.distance(then, now) > max(noise.LIMIT, _CONTROL * noise.distance(again, now)):
        return _changed("has another distribution:", then, now)
    count = int(np.count_nonzero(now != again))
    allowed = _CONTROL * max(1, 4 * noise.ENOUGH / max(count, 1))  # The norm of a few numbers varies widely.
    is_dense = count >= noise.ENOUGH and noise.is_plain(now - again)
    if is_dense and np.linalg.norm(then - now) > allowed * np.linalg.norm(again - now):
        return _changed("differs by more than its random part:", then, now)
    return _DRAWN


def _relation(stored: Array, today: Array) -> str | None:
    """Words for a change that keeps the numbers themselves."""
    then, now = noise.sample(stored).ravel(), noise.sample(today).ravel()
    if then.size > 2 and then.std() and now.std():
        slope = np.mean((then - then.mean()) * now) / then.var()
        offset = now.mean() - slope * then.mean()
        if np.linalg.norm(now - slope * then - offset) < _ROUNDING / 10 * np.linalg.norm(now):
            shift = f", plus {offset:.4g}" if abs(offset) > _ROUNDING * now.std() else ""
            return f"is {slope:.4g} times the baseline's{shift}" if not np.array_equal(then, now) else None
    is_reordered = not noise.is_discrete(then) and stored.max() == today.max()
    if is_reordered and np.array_equal(np.sort(stored, axis=None), np.sort(today, axis=None)):
        return "holds the baseline's values in another order"
    return None


def _changed(start: str, then: Array, now: Array) -> Difference:
    def words(x: Array) -> str:
        if x.min() == x.max():
            return f"{'all ' if x.size > 1 else ''}{x.flat[0]:.6g}"
        if x.size <= 4:
            return f"[{', '.join(f'{value:.6g}' for value in x.flat)}]"
        return f"{x.mean():.2g} ± {x.std():.2g}, from {x.min():.3g} to {x.max():.3g}"

    return Difference("changed", f"{start} {words(now)}; the baseline's is {words(then)}")


def _pooled_distance(pairs: list[tuple[Array, Array]]) -> float:
    """Small tensors that each pass may fail together. Each pair is brought to the same range first."""
    scaled = []
    for then, now in ((noise.sample(a), noise.sample(b)) for a, b in pairs if a.size < _POOLED):
        size = np.abs([then, now]).max()
        if size < np.inf and not noise.is_discrete(now) and noise.is_plain(now):
            scaled.append(np.array([then.ravel(), now.ravel()]) / size)
    return noise.distance(*np.concatenate(scaled, axis=1)[:, None]) if scaled[1:] else 0.0


def _is_noise(array: Array) -> bool:
    if array.size < noise.ENOUGH / 2 or not is_float(array):
        return False
    x = noise.sample(array)
    is_varied = np.isfinite(x).all() and len(np.unique(x)) > x.size / 2 and not noise.is_discrete(x)
    return bool(is_varied and not noise.is_typed_in(x) and noise.pattern(x) < noise.LIMIT / 2)


def _family(array: Array) -> str:
    """Whole numbers of any width are one."""
    return "i" if array.dtype.kind in "biu" else array.dtype.kind


def _finite(array: Array) -> Array:
    return np.asarray(np.nan_to_num(noise.parts_of(array), posinf=0, neginf=0))


def _is_few_labels(array: Array) -> bool:
    return array.size < noise.ENOUGH and (
        not is_float(array) or (array.size > 1 and noise.is_discrete(array))
    )


def _is_copy(first: Array, second: Array) -> bool:
    return first.flat[0] == second.flat[0] and np.array_equal(first, second) and _is_noise(first)
