"""One primitive with its parameters and operand types: its kernel, its float64 twin and its gradient.

Work is cached per op, never per group of ops, so that repeated blocks, unrolled loops and any subset of a
tape share it, and so that XLA cannot fuse away a rounding.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from xcheck.tape.live import Mode
from xcheck.tape.precision import Rounding, to_tf32
from xcheck_jax import compat
from xcheck_jax.exact import exact_kernel

CUSTOM = frozenset({"custom_jvp_call", "custom_vjp_call"})
FOREIGN = frozenset({"pure_callback", "io_callback", "ffi_call", "call_exported"})
_FIXED_WIDTH = FOREIGN | {"bitcast_convert_type", "nextafter", "custom_linear_solve"}

# These cut the time to compile a small op to a quarter. Beyond `_SMALL` steps of work, optimising pays.
_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_SMALL = 2**18
# XLA's simplifier aborts the process on the kernel's gradient of some transposed convolutions.
_UNSIMPLIFIED = {"xla_disable_hlo_passes": "algsimp"}

_tf32: ContextVar[Rounding | None] = ContextVar("tf32", default=None)


def is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


@cache
def widened(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


@cache
def is_narrow(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4)


def held(value: Any, dtype: Any, mode: Mode) -> Any:
    """A tensor of `dtype` as a replay holds it. In a wide one, 16-bit floats are rounded float64 values."""
    if not mode.wide:
        return value if value.dtype == dtype else value.astype(dtype)
    if is_narrow(dtype) and not mode.unrounded:
        value = value.astype(dtype)
    return value if value.dtype == widened(dtype) else value.astype(widened(dtype))


@contextmanager
def computing() -> Iterator[None]:
    """What kernels need, whatever the user has set for their own code."""
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        yield


@contextmanager
def imitating_tf32(rounding: Rounding) -> Iterator[None]:
    token = _tf32.set(rounding)
    try:
        yield
    finally:
        _tf32.reset(token)


def specs(avals: Sequence[Any]) -> list[Any]:
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]


class Op:
    def __init__(self, primitive: Any, params: Mapping[str, Any], ins: tuple[Any, ...]) -> None:
        self.primitive = primitive
        self.name = compat.name_of(primitive)
        self.params = params
        self.ins = ins
        self._x64 = jax.config.jax_enable_x64
        self._pulls: dict[tuple[tuple[int, ...], tuple[int, ...]], Any] = {}

    @cached_property
    def outs(self) -> tuple[Any, ...]:
        if self.name in CUSTOM:
            return tuple(compat.custom_body(self.params).out_avals)
        avals, _ = self.primitive.abstract_eval(*self.ins, **self.params)
        return tuple(avals) if self.primitive.multiple_results else (avals,)

    def compute(self, values: Sequence[Any], mode: Mode) -> list[Any]:
        if not mode.wide:
            if (rounding := _tf32.get()) and self._allows_tf32:
                values = [to_tf32(v, rounding) if v.dtype == np.float32 else v for v in values]
            return self._kernel(values)
        if self.twin:
            results = self.twin._kernel(values)
        else:
            # Random bits become floats by a bitcast, which loses nothing.
            mode.exact &= not any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in self.ins)
            narrow = Mode(wide=False, unrounded=False)
            results = self._kernel([held(v, a.dtype, narrow) for v, a in zip(values, self.ins, strict=True)])
        return [held(result, aval.dtype, mode) for result, aval in zip(results, self.outs, strict=True)]

    @cached_property
    def _allows_tf32(self) -> bool:
        """As on a GPU, code that asks for full precision gets it."""
        full = (jax.lax.Precision.HIGHEST,) * 2, jax.lax.DotAlgorithmPreset.F32_F32_F32
        return self.name in ("dot_general", "conv_general_dilated") and self.params["precision"] not in full

    @cached_property
    def twin(self) -> "Op | None":
        """The same op in float64, if it has one. Needs x64 enabled."""
        if self.name in _FIXED_WIDTH | CUSTOM:
            return None
        try:
            params = {key: _wide_param(value) for key, value in self.params.items()}
            twin = op_for(self.primitive, params, tuple(map(_wide_type, self.ins)))
            return twin if all(aval.dtype == widened(aval.dtype) for aval in twin.outs) else None
        except TypeError:  # A nested jaxpr holds float32 constants.
            return None

    def pull(self, wrt: tuple[int, ...], given: tuple[int, ...]) -> Any:
        """A jaxpr from all operands and the `given` outputs' cotangents to the `wrt` operands' gradients."""

        def gradients(operands: list[Any], cotangents: list[Any]) -> Any:
            def function(*chosen: Any) -> list[Any]:
                results = self._bind(
                    *(dict(enumerate(operands)) | dict(zip(wrt, chosen, strict=True))).values()
                )
                return [results[at] for at in given]

            return jax.vjp(function, *(operands[at] for at in wrt))[1](cotangents)

        if (wrt, given) not in self._pulls:
            # A custom rule is the user's code, which may depend on the default dtypes.
            with compat.enable_x64(self._x64 or self.name not in CUSTOM):
                closed = jax.make_jaxpr(gradients)(specs(self.ins), specs([self.outs[at] for at in given]))
            live, _ = dce_jaxpr(closed.jaxpr, [True] * len(wrt), instantiate=True)
            self._pulls[wrt, given] = ClosedJaxpr(live, closed.consts)
        return self._pulls[wrt, given]

    def _bind(self, *operands: Any) -> list[Any]:
        results = compat.bind(self.primitive, operands, self.params)
        return list(results) if self.primitive.multiple_results else [results]

    @cached_property
    def _kernel(self) -> Callable[[Sequence[Any]], list[Any]]:
        """Takes and returns NumPy arrays, and JAX's own for random keys."""
        if exact := exact_kernel(self.name, self.params, self.ins, self.outs):
            if self.primitive.multiple_results:
                return lambda values: [np.asarray(result) for result in exact(*values)]
            return lambda values: [np.asarray(exact(*values))]
        lowered = jax.jit(lambda *operands: self._bind(*operands)).lower(*specs(self.ins))
        compiled = lowered.compile(compiler_options(self._work(), [self.params]))
        keys = [is_key(aval) for aval in self.outs]
        return lambda values: [
            r if key else np.asarray(r) for r, key in zip(compiled(*values), keys, strict=True)
        ]

    def _work(self) -> int:
        """Roughly how many steps XLA's generated code takes. Matmuls call a library instead."""
        if self.name == "conv_general_dilated":
            kernel = self.ins[1]
            features = kernel.shape[self.params["dimension_numbers"].rhs_spec[0]]
            return int(self.outs[0].size * kernel.size // max(features, 1))
        return max((int(aval.size) for aval in (*self.ins, *self.outs)), default=0)


def op_for(primitive: Any, params: Mapping[str, Any], ins: tuple[Any, ...]) -> Op:
    if (
        compat.name_of(primitive) in CUSTOM or primitive.name in FOREIGN
    ):  # These hold on to the user's functions.
        return Op(primitive, params, ins)
    settings = jax.config.jax_enable_x64, jax.config.jax_threefry_partitionable
    return _shared(primitive, tuple(params.items()), ins, settings)


@lru_cache(maxsize=8192)
def _shared(primitive: Any, params: tuple[tuple[str, Any], ...], ins: tuple[Any, ...], _settings: Any) -> Op:
    return Op(primitive, dict(params), ins)


def compiler_options(work: int, params: Iterable[Mapping[str, Any]]) -> dict[str, Any] | None:
    """For ops with these parameters, of which the largest takes this many steps."""
    options = dict(quick_options()) if work < _SMALL else {}
    if any(max(each.get("lhs_dilation") or (1,)) > 1 for each in params) and _knows(*_UNSIMPLIFIED.items()):
        options |= _UNSIMPLIFIED
    return options or None


@cache
def quick_options() -> Mapping[str, Any]:
    """XLA retires its options without notice, and refuses those that it does not know."""
    return _QUICK if _knows(*_QUICK.items()) else dict(filter(_knows, _QUICK.items()))


@cache
def _knows(*options: tuple[str, Any]) -> bool:
    try:
        jax.jit(lambda: ()).lower().compile(dict(options))
    except RuntimeError:
        return False
    return True


def _wide_type(aval: Any) -> Any:
    return aval.update(dtype=widened(aval.dtype), weak_type=False)


def _wide_param(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return widened(value)
    if isinstance(value, Jaxpr):  # The combiner of a scatter or a reduction.
        wide = specs([_wide_type(variable.aval) for variable in value.invars])
        return jax.make_jaxpr(jaxpr_as_fun(ClosedJaxpr(value, ())))(*wide).jaxpr
    if any(compat.jaxprs_in_params({"": value})):
        raise TypeError("a nested computation keeps its own dtypes")
    return value
