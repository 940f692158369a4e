"""Where the names say that a pairing is wrong.

Names of two sides rarely match, so only what tells two weights of one side apart is trusted. The port's
`fc_mu` and `fc_logvar` differ in `mu` against `logvar`. If the reference has these words too, each on the
source of the other weight, the pairing is crossed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from xcheck.weights import names
from xcheck.weights.pairing import Pairing
from xcheck.weights.uses import Kernel, Use

_WORD = re.compile(r"[a-z]+(?:[._/]?\d+)*")
_AUTOMATIC = re.compile(
    r"\b([A-Z][A-Za-z0-9]*|dense|embedding|lstm|gru|sequential|functional|\w*(?:conv\dd|normalization|attention)\w*?)_\d+\b"
)
"""Flax and Keras number unnamed layers as they are constructed, which says nothing of their job."""
_LEAVES = {
    **dict.fromkeys(("kernel", "scale", "gamma", "embedding", "embeddings", "w"), "weight"),
    **dict.fromkeys(("beta", "offset", "b"), "bias"),
}


def contradictions(pairing: Pairing) -> dict[str, str]:
    """For each of the port's weights that is paired against its name, the source that the name asks for."""
    once = [Counter(use.name for use in side) for side in zip(*pairing.pairs, strict=True)]
    by_size: dict[int, list[tuple[Use, Use]]] = defaultdict(list)
    for ours, theirs in pairing.pairs:
        if once[0][ours.name] == once[1][theirs.name] == 1 and not pairing.rules.pins(ours.name):
            by_size[ours.value.size].append((ours, theirs))
    return {ours: theirs for pairs in by_size.values() for ours, theirs in _crossed(pairs)}


def misordered(pairing: Pairing) -> Iterator[tuple[str, list[str]]]:
    """Each fused kernel whose name, as `qkv` or `gate_up` does, lists its parts in another order."""
    for side in (0, 1):
        parts = defaultdict(list)
        for atom in sorted(pairing.atoms, key=lambda atom: atom[side].places[0]):
            if not pairing.rules.pins(atom[0].kernel.name):
                parts[atom[side].kernel].append(atom[1 - side].kernel.name)
        for fused, others in parts.items():
            listing = re.sub(r"qkv|kv|qk", lambda found: f"_{'_'.join(found[0])}_", fused.name.lower())
            order = [names.synonym(word) for word in _WORD.findall(listing)]
            common = frozenset.intersection(*map(_words, others))
            places = [[at for at, word in enumerate(order) if word in _words(n) - common] for n in others]
            if all(len(found) == 1 for found in places) and places != sorted(places):
                yield fused.name, others


def _crossed(pairs: Sequence[tuple[Use, Use]]) -> Iterator[tuple[str, str]]:
    words = [(_words(ours.name), _words(theirs.name)) for ours, theirs in pairs]
    holders = defaultdict(set)
    for at, (ours, theirs) in enumerate(words):
        for word in theirs - ours:
            holders[word].add(at)
    wanted: dict[int, int] = {}
    for at, (ours, theirs) in enumerate(words):
        rivals = {other for word in ours - theirs for other in holders[word]}
        rivals = {other for other in rivals if not _support(words[at], words[other])}
        if rivals:
            wanted[at] = max(sorted(rivals), key=lambda other: len(ours & words[other][1]))
    for at, other in wanted.items():
        # One shared word may be chance, unless the two are parallel branches. Numbers may start at 0 or at 1.
        shared = (words[at][0] - words[at][1]) & words[other][1]
        if _returns(wanted, at):
            yield pairs[at][0].name, pairs[other][1].name
        elif _are_parallel(pairs[at][0], pairs[other][0]) and any(word.isalpha() for word in shared):
            yield from ((pairs[a][0].name, pairs[b][1].name) for a, b in ((at, other), (other, at)))


def _support(first: tuple[frozenset[str], ...], second: tuple[frozenset[str], ...]) -> bool:
    """Whether a word that tells two of the port's weights apart does the same for their sources."""
    return any((a[0] - b[0]) & (a[1] - b[1]) for a, b in ((first, second), (second, first)))


def _returns(wanted: Mapping[int, int], start: int) -> bool:
    """Whether the weights could pass their sources round, so that each gets the one that it asks for."""
    at: int | None = start
    for _ in wanted:
        if at is None or (at := wanted.get(at)) == start:
            break
    return at == start


def _are_parallel(first: Use, second: Use) -> bool:
    are_kernels = isinstance(first, Kernel) and isinstance(second, Kernel)
    return are_kernels and first.upstream == second.upstream


@cache
def _words(name: str) -> frozenset[str]:
    """`blocks.0.q_proj.kernel` has `blocks0`, `query`, `proj` and `weight`."""
    owner, _, leaf = _AUTOMATIC.sub(r"\1", name).replace("/", ".").rpartition(".")
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", f"layers{owner}" if owner[:1].isdigit() else owner)
    found = _WORD.findall(f"{text}_{_LEAVES.get(leaf, leaf)}".lower())
    return frozenset(names.synonym(re.sub(r"[._/](?=\d)", "", word, count=1)) for word in found)
