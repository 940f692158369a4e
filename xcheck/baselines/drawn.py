"""Was a value that differs from its recording drawn at random? Only then may the stored one stand in.

The evidence, from the strongest: today's value is the stored one scaled or moved; a second build draws
it anew; it lies in a checkpoint; statistics; and what became of the other values of its kind.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from xcheck.baselines import noise
from xcheck.baselines.checkpoints import holder_of
from xcheck.tape.data import Array, is_float

_ROUNDING = 1e-5
"""Of each element: another CPU or kernel may compute a table this differently."""
_PERHAPS_ROUNDING = 1e-4
"""Of the largest element."""
_CONTROL = 4
"""A score counts if it is this many times that of two builds today."""
_SEARCHED = 4
"""How many arrays are looked for in files."""


@dataclass(frozen=True)
class Difference:
    kind: Literal["drawn", "changed", "unsure"]
    words: str = ""
    """What follows the value's name in a sentence."""


_DRAWN = Difference("drawn")


@dataclass
class Values:
    """Named arrays of one kind, such as a model's parameters."""

    stored: Mapping[str, Array]
    today: Mapping[str, Array]
    rebuild: Callable[[], Mapping[str, Array]] = dict
    """Today's once more, if they can be made again."""
    files: Callable[[], list[Path]] = list
    """Those from which they may be loaded."""
    repeated: Collection[str] = ()
    """The names that two builds agreed on, when they were recorded."""

    def differences(self) -> dict[str, Difference]:
        names = [name for name, then in self.stored.items() if not is_same(then, self.today[name])]
        found = {name: self._alone(name) for name in names}
        if drawn := [name for name in names if found[name] is _DRAWN]:
            found |= self._together(drawn, [name for name in self.stored if name not in found])
        return found

    @cached_property
    def _again(self) -> Mapping[str, Array]:
        return self.rebuild()

    def _is_unseeded(self, name: str) -> bool:
        return name in self._again and not is_same(self.today[name], self._again[name])

    def _alone(self, name: str) -> Difference:
        then, now = self.stored[name], self.today[name]
        if is_float(then) != is_float(now):
            return Difference("changed", f"is {now.dtype}, and was {then.dtype}")
        if then.shape != now.shape:
            is_ragged = self._is_unseeded(name) and self._again[name].shape != now.shape
            return (
                _DRAWN if is_ragged else Difference("changed", f"has shape {now.shape}, and had {then.shape}")
            )
        if not np.array_equal(np.isfinite(then), np.isfinite(now)):
            return Difference("changed", "has NaN or infinity in other places")
        then, now = (np.nan_to_num(x, posinf=0, neginf=0) for x in (then, now))
        if is_float(then) and np.abs(then - now).max() <= _PERHAPS_ROUNDING * np.abs(then).max():
            return Difference("unsure", "differs by little more than rounding would explain")
        if self._is_unseeded(name) and self._again[name].shape == now.shape:
            return _against_two_draws(*map(noise.sample, (then, now, self._again[name])))
        others = (n for n, x in self.stored.items() if x.shape == now.shape and _is_copy(x, now))
        if other := next(others, None):
            return Difference("changed", f"holds the values that {other} had")
        return _against_one_draw(then, now)

    def _together(self, drawn: list[str], same: list[str]) -> dict[str, Difference]:
        """Each of `drawn` could be a new draw. Is that still so beside the others?"""
        alike = sorted((n for n in drawn if self.stored[n].shape == self.today[n].shape), key=self._size)
        seeded = [name for name in alike if not self._is_unseeded(name)]
        if loaded := self._loaded(alike[::-1], seeded):
            return loaded
        if _pooled_distance([(self.stored[name], self.today[name]) for name in alike]) > noise.LIMIT:
            return dict.fromkeys(alike, Difference("changed", "has another distribution, with its fellows"))
        words = "is now drawn without a seed, and was the same in every build; was it loaded?"
        found = {n: Difference("unsure", words) for n in alike if n not in seeded and n in self.repeated}
        # A few labels may repeat by chance, and then pass for seeded.
        doubted = [n for n in seeded if self._size(n) >= noise.ENOUGH or not noise.is_discrete(self.today[n])]
        if not doubted and len(seeded) < len(drawn):
            return found
        kept = [name for name in same if _is_noise(self.today[name])]
        if kept and not any(holder_of(self.today[name], self._files) for name in kept[:_SEARCHED]):
            return found | {name: self._beside(name, kept) for name in seeded}
        if sum(map(self._size, seeded)) < noise.ENOUGH:
            found |= dict.fromkeys(
                seeded, Difference("unsure", "differs, and is too small to tell a draw by")
            )
        return found

    def _loaded(self, names: list[str], seeded: list[str]) -> dict[str, Difference]:
        for name in names[:_SEARCHED]:
            if file := holder_of(self.stored[name], self._files):
                words = f"no longer holds the values in {file.name}, which the baseline's did"
                held = (n for n in names if holder_of(self.stored[n], [file]))
                return dict.fromkeys(held, Difference("changed", words))
            if name in seeded and (file := holder_of(self.today[name], self._files)):
                return {
                    name: Difference("unsure", f"holds values in {file.name} that are not the baseline's")
                }
        return {}

    def _beside(self, name: str, kept: list[str]) -> Difference:
        """`kept` look drawn and are as they were, so their random stream has not changed."""
        now = noise.sample(self.today[name])
        twins = (
            other for other in kept if noise.distance(noise.sample(self.today[other]), now) < noise.LIMIT
        )
        if twin := next(twins, None):
            return Difference(
                "changed", f"has other values, though the random stream that drew {twin} is the same"
            )
        return Difference("unsure", f"could be a new draw, but {kept[0]} looks drawn too and has not changed")

    @cached_property
    def _files(self) -> list[Path]:
        return self.files()

    def _size(self, name: str) -> int:
        return self.today[name].size


def is_same(then: Array, now: Array) -> bool:
    if then.shape != now.shape or is_float(then) != is_float(now):
        return False
    if np.array_equal(then, now):
        return True
    if then.dtype.kind not in "fc":
        return False
    typical = float(np.median(np.abs(np.nan_to_num(noise.sample(then), posinf=0, neginf=0))))
    return np.allclose(now, then, _ROUNDING, _ROUNDING / 10 * min(typical, 1), equal_nan=True)


def _against_one_draw(stored: Array, today: Array) -> Difference:
    then, now = noise.sample(stored), noise.sample(today)
    if not (noise.is_discrete(then) and noise.is_discrete(now) and 1 < then.size < noise.ENOUGH):
        if words := _relation(stored, today):
            return Difference("changed", words)
        if noise.is_typed_in(then) or noise.is_typed_in(now):
            return _changed("is", then, now)
    if noise.distance(then, now) > noise.LIMIT:
        return _changed("has another distribution:", then, now)
    if abs(noise.correlation(then, now)) > noise.LIMIT or max(map(noise.pattern, (then, now))) > noise.LIMIT:
        where = f"{np.count_nonzero(stored != today):,} of {today.size:,} places"
        gap = np.abs(stored.astype(float) - today).max()
        return Difference("changed", f"differs in {where}, by up to {gap:.3g}, and not as a new draw would")
    return _DRAWN


def _against_two_draws(then: Array, now: Array, again: Array) -> Difference:
    """Today's is unseeded. Its two draws show how far apart chance puts them, whatever pattern they share."""
    if noise.distance(then, now) > max(noise.LIMIT, _CONTROL * noise.distance(again, now)):
        return _changed("has another distribution:", then, now)
    is_dense = np.count_nonzero(now != again) >= noise.ENOUGH and noise.pattern(now - again) < noise.LIMIT
    if is_dense and np.linalg.norm(then - now) > _CONTROL * np.linalg.norm(again - now):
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
    for then, now in ((noise.sample(a).ravel(), noise.sample(b).ravel()) for a, b in pairs if a.size < 4096):
        if (size := np.abs([then, now]).max()) < np.inf and not noise.is_discrete(now):
            scaled.append(np.array([then, now]) / size)
    return noise.distance(*np.concatenate(scaled, axis=1)[:, None]) if scaled[1:] else 0.0


def _is_noise(array: Array) -> bool:
    if array.size < noise.ENOUGH / 2 or not is_float(array):
        return False
    x = noise.sample(array)
    is_varied = np.isfinite(x).all() and len(np.unique(x)) > x.size / 2 and not noise.is_discrete(x)
    return bool(is_varied and not noise.is_typed_in(x) and noise.pattern(x) < noise.LIMIT / 2)


def _is_copy(first: Array, second: Array) -> bool:
    return first.flat[0] == second.flat[0] and np.array_equal(first, second) and _is_noise(first)
