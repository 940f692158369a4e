"""An attention mask in words."""

from dataclasses import dataclass

import numpy as np

from xcheck.causes.attention.shares import Shares
from xcheck.tape.data import Array


@dataclass(frozen=True)
class Pattern:
    """A query sees the keys from `back` before it to `ahead` after it; None means all of them."""

    back: int | None = None
    ahead: int | None = None
    keys: bool = False
    """Some keys are hidden from every query of their sequence, as padding is."""
    queries: bool = False

    def __str__(self) -> str:
        parts = [self._band(), "padded keys" * self.keys, "padded queries" * self.queries]
        return " and ".join(part for part in parts if part) or "nothing"

    def _band(self) -> str:
        if self.ahead == 0:
            return "later keys" if self.back is None else f"all but a causal window of {self.back + 1} keys"
        if self.back is None:
            if self.ahead == -1:
                return "later keys and the query's own"
            return "" if self.ahead is None else f"keys beyond position i {self.ahead:+d} for query i"
        if self.ahead is None:
            return "earlier keys" if self.back == 0 else f"keys before position i {-self.back:+d} for query i"
        return f"all keys but positions i {-self.back:+d} to i {self.ahead:+d} for query i"


def pattern_of(hidden: Array) -> Pattern | None:
    """For a mask of shape (..., queries, keys)."""
    distance = np.arange(hidden.shape[-1]) - np.arange(hidden.shape[-2])[:, None]
    reached = distance[~hidden.reshape(-1, *distance.shape).all(axis=0)]
    if not reached.size:
        return None
    back, ahead = -int(reached.min()), int(reached.max())
    for limits in ((None, None), (None, ahead), (back, None), (back, ahead)):
        band = np.zeros(distance.shape, bool)
        band |= limits[0] is not None and distance < -back
        band |= limits[1] is not None and distance > ahead
        keys = hidden.all(axis=-2, keepdims=True) & ~band.all(axis=-2, keepdims=True)
        queries = hidden.all(axis=-1, keepdims=True) & ~(band | keys).all(axis=-1, keepdims=True)
        if np.array_equal(hidden, band | keys | queries):
            return Pattern(limits[0], limits[1], bool(keys.any()), bool(queries.any()))
    return None


_ADDITIVE = {
    "torch": "scores.masked_fill(~keep, -math.inf), or attn_mask=keep in F.scaled_dot_product_attention",
    "jax": "jnp.where(keep, scores, -1e9), or mask=keep in dot_product_attention",
    "tensorflow": "tf.where(keep, scores, -1e9), or attention_mask=keep in MultiHeadAttention",
    "onnx": "Where(keep, scores, -inf), or a boolean attn_mask in Attention",
}
_CAUSAL = {
    "torch": "is_causal=True, or keep = torch.ones(T, T, dtype=torch.bool).tril()",
    "jax": "is_causal=True, or keep = jnp.tril(jnp.ones((T, T), bool))",
    "tensorflow": "use_causal_mask=True, or keep = tf.linalg.band_part(tf.ones((T, T), tf.bool), -1, 0)",
    "onnx": "is_causal=1",
}


_TORCH_SENSES = (
    "; True means blocked in nn.MultiheadAttention and masked_fill, "
    "but visible in F.scaled_dot_product_attention"
)
_SLIGHT = 1e-3


def contrast(theirs: Shares, ours: Shares, framework: str) -> tuple[str, str]:
    """What differs, and the fix."""
    axes = _query_and_key(theirs, ours)
    wanted, actual = (_oriented(side.hidden, axes) for side in (theirs, ours))
    expected, got = pattern_of(wanted), pattern_of(actual)
    hides = f"the reference hides {expected or 'some keys'}"
    proper = f"hide them before the softmax: {_ADDITIVE.get(framework, 'np.where(keep, scores, -np.inf)')}"
    if (ours.gap or 0) > _SLIGHT > (theirs.gap or 0) and wanted.any():
        return f"the port's mask only moves scores by {ours.gap:.3g}, where {hides}", proper
    if ((ours.scores == 0) & ~ours.hidden & theirs.hidden).any():
        return f"the port's mask sets scores to zero, where {hides}", proper
    blind, own_blind = (np.asarray(hidden.all(axis=-1)) for hidden in (wanted, actual))
    if blind.any() and np.array_equal(wanted[~blind], actual[~blind]):
        results = [_blind_rows(side, _oriented(side.values(), axes)[blind]) for side in (ours, theirs)]
        if results[0] != results[1] and np.array_equal(blind, own_blind):
            return (
                f"a query that sees no key gives {results[0]} in the port, and {results[1]} in the reference",
                "overwrite the output of such queries, or leave them out on both sides",
            )
    if np.array_equal(wanted, ~actual):
        summary = f"the port's mask is inverted: {hides}, and the port hides all the others"
        return summary, "negate the mask" + _TORCH_SENSES * (framework == "torch")
    if np.array_equal(wanted, actual):
        if not ours.kept.all():
            return "the port masks after the softmax, so its weights do not sum to 1", proper
        if not theirs.kept.all():
            return (
                "the reference masks after the softmax, and the port before it",
                "multiply its result by the mask",
            )
        return (
            "the masks lower other scores, or by other amounts",
            "use the reference's mask, with its fill value",
        )
    if np.array_equal(wanted, actual.swapaxes(-1, -2)):
        return (
            f"the port's mask is transposed: it hides {got or 'other keys'}, where {hides}",
            "give the mask the axes (..., queries, keys); a padding mask is keep[:, None, None, :]",
        )
    if got is None or got == expected:
        return (
            f"{hides}, and the port hides other ones",
            "build the mask as the reference does, with the axes (batch, heads, queries, keys)",
        )
    return f"the port hides {got}, where {hides}", _fix(expected, got, framework)


def _query_and_key(theirs: Shares, ours: Shares) -> tuple[int | None, int]:
    """The queries' axis is the last besides the keys', unless a mask is a band along another."""
    key, shape = theirs.axes[-1], theirs.bias.shape
    others = [axis for axis in reversed(range(len(shape))) if axis != key]
    if len(shape) < 3 and shape[0] != shape[-1]:
        return None, key
    square = [axis for axis in others if shape[axis] == shape[key]]
    if square and others[0] not in square:
        bands = [pattern_of(_oriented(side.hidden, (square[0], key))) for side in (theirs, ours)]
        if any(band and (band.back, band.ahead) != (None, None) for band in bands):
            return square[0], key
    return next(iter(others), None), key


def _oriented(array: Array, axes: tuple[int | None, int]) -> Array:
    """As (..., queries, keys)."""
    query, key = axes
    return (
        np.moveaxis(array, key, -1)[..., None, :]
        if query is None
        else np.moveaxis(array, (query, key), (-2, -1))
    )


def _fix(expected: Pattern | None, got: Pattern, framework: str) -> str:
    if expected is None:
        return "build the mask as the reference does"
    if expected == Pattern():
        return "remove the mask"
    fixes = []
    if (expected.back, expected.ahead) == (None, 0) != (got.back, got.ahead):
        fixes.append(f"make it causal: {_CAUSAL.get(framework, 'keep = np.tri(T, dtype=bool)')}")
    elif (expected.back, expected.ahead) != (got.back, got.ahead):
        low = "" if expected.back is None else f"{-expected.back} <= "
        high = "" if expected.ahead is None else f" <= {expected.ahead}"
        fixes.append(
            f"let query i see key j only if {low}j - i{high}"
            if low or high
            else "let each query see keys at any distance"
        )
    for name, wanted, actual, index in (
        ("keys", expected.keys, got.keys, "[:, None, None, :]"),
        ("queries", expected.queries, got.queries, "[:, None, :, None]"),
    ):
        if wanted != actual:
            fixes.append(
                f"hide the padded {name}, with keep{index}" if wanted else f"do not hide the padded {name}"
            )
    return "; ".join(fixes)


def _blind_rows(side: Shares, rows: Array) -> str:
    if side.has_nan:
        return "NaN"
    if not rows.any():
        return "zeros"
    return "the mean of the values" if np.allclose(rows, rows[:, :1]) else "attention without the mask"
