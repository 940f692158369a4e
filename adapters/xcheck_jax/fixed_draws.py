"""Fixing a step's random draws, so that its dropout drops nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp

from xcheck.tape.training import FixedDraws
from xcheck_jax import compat

_SAMPLERS = jax.random.uniform.__globals__
"""The public samplers look their private halves up here at each call, however early they were imported."""
_draws = compat.make_user_context()
"""JAX shares no trace between different values of this."""


def _fixing(real: Callable[..., Any], value: Callable[..., Any]) -> Callable[..., Any]:
    def sampler(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        # Other distributions are made of uniform draws, and some would reject a fixed one for ever.
        if not _draws.value or sys._getframe(2).f_globals is _SAMPLERS:
            return result
        return jnp.full_like(result, value(_draws.value, *args))

    return sampler


@contextmanager
def fixed(draws: FixedDraws | None) -> Iterator[None]:
    samplers: dict[str, Any] = {
        "_uniform": _fixing(_SAMPLERS["_uniform"], lambda draws, *_: draws.uniform),
        "_bernoulli": _fixing(_SAMPLERS["_bernoulli"], lambda draws, key, p, *_: p > draws.bernoulli),
    }
    with patch.multiple(sys.modules[_SAMPLERS["__name__"]], **samplers), _draws(draws):
        yield
