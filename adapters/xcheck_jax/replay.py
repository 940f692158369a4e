"""The steps that replay nodes, and the chain rule over them.

Each op's gradient is JAX's own. Chaining them here spares a trace or a compilation for each set of nodes.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from xcheck.tape.data import Array
from xcheck.tape.live import Mode, Replayer, Step
from xcheck_jax import compat
from xcheck_jax.interpreter import Evaluator
from xcheck_jax.ops import Op, computing, held, is_narrow, widened


class Rule(Protocol):
    def forward(self, values: Sequence[Any], mode: Mode) -> list[Any]: ...

    def backward(
        self, values: Sequence[Any], wrt: tuple[int, ...], cotangents: dict[int, Any], mode: Mode
    ) -> list[Any]:
        """The gradients of the `wrt` operands, given the cotangents of some outputs, by position."""


@dataclass(frozen=True)
class OpRule:
    op: Op
    keys: dict[int, Any]
    """The operands that are random keys, which a tape holds only as bits."""

    def _keyed(self, values: Sequence[Any]) -> list[Any]:
        return [self.keys.get(at, value) for at, value in enumerate(values)]

    def forward(self, values: Sequence[Any], mode: Mode) -> list[Any]:
        return Evaluator(mode).primitive(self.op, self._keyed(values))

    def backward(
        self, values: Sequence[Any], wrt: tuple[int, ...], cotangents: dict[int, Any], mode: Mode
    ) -> list[Any]:
        # The twin's rule has its constants in float64.
        pull = ((mode.wide and self.op.twin) or self.op).pull(wrt, tuple(cotangents))
        gradients = Evaluator(mode).evaluate(pull, [*self._keyed(values), *cotangents.values()])
        return [held(g, self.op.ins[at].dtype, mode) for g, at in zip(gradients, wrt, strict=True)]


@dataclass(eq=False)
class _Tracked:
    """A tensor that depends on something whose gradient is wanted."""

    value: Array
    calls: list["_Call"] = field(repr=False)
    gradient: Array | None = None

    def receive(self, gradient: Array) -> None:
        self.gradient = gradient if self.gradient is None else np.asarray(self.gradient + gradient)


@dataclass(frozen=True)
class _Call:
    rule: Rule
    operands: Sequence[Any]
    results: Sequence[Any]
    mode: Mode

    def backward(self) -> None:
        cotangents = {at: r.gradient for at, r in _tracked(self.results).items() if r.gradient is not None}
        if cotangents:
            wanted = _tracked(self.operands)
            gradients = self.rule.backward(_bare(self.operands), tuple(wanted), cotangents, self.mode)
            for operand, gradient in zip(wanted.values(), gradients, strict=True):
                operand.receive(gradient)


def _tracked(tensors: Sequence[Any]) -> dict[int, _Tracked]:
    return {at: tensor for at, tensor in enumerate(tensors) if isinstance(tensor, _Tracked)}


def _bare(tensors: Sequence[Any]) -> list[Any]:
    return [tensor.value if isinstance(tensor, _Tracked) else tensor for tensor in tensors]


def step_of(rule: Rule) -> Step:
    def step(operands: Sequence[Any], mode: Mode) -> list[Any]:
        results = rule.forward(_bare(operands), mode)
        if tracked := _tracked(operands):
            calls = next(iter(tracked.values())).calls
            results = [_Tracked(r, calls) if widened(r.dtype).kind in "fc" else r for r in results]
            calls.append(_Call(rule, operands, results, mode))
        return results

    return step


def detach(operands: Sequence[Any], mode: Mode) -> list[Any]:
    """Passes on no gradient at all: a zero would turn an infinite slope upstream into NaN."""
    return _bare(operands)


def recorded(values: Sequence[Array]) -> Step:
    return lambda operands, mode: [held(value, value.dtype, mode) for value in values]


def conjugate(value: Array) -> Array:
    """JAX's gradient for a complex number is the conjugate of PyTorch's and TensorFlow's."""
    return np.asarray(value.conj()) if value.dtype.kind == "c" else value


def on_tape(value: Any) -> Array:
    array = np.asarray(value)
    return array.astype(np.float32) if is_narrow(array.dtype) else array


class JaxReplayer(Replayer):
    @abstractmethod
    def settings(self) -> AbstractContextManager[None]:
        """Puts the precision in force."""

    def native(self, value: Array, narrow: str | None, mode: Mode) -> Any:
        return held(np.asarray(value), np.dtype(narrow) if narrow else value.dtype, mode)

    def array(self, tensor: Any) -> Array:
        return on_tape(tensor)

    @contextmanager
    def replaying(self, mode: Mode) -> Iterator[None]:
        # Every op states its dtypes, so x64 widens nothing by itself.
        with compat.enable_x64(True), self.settings(), computing():
            yield

    def pull_back(
        self, function: Callable[[Sequence[Any]], list[Any]], at: list[Any], cotangents: Sequence[Array]
    ) -> tuple[list[Any], list[Any] | None]:
        calls: list[_Call] = []
        leaves = [_Tracked(value, calls) for value in at]
        results = function(leaves)
        for index, result in _tracked(results).items():
            result.receive(np.asarray(conjugate(cotangents[index]), result.value.dtype))
        try:
            while calls:
                calls.pop().backward()
        except (NotImplementedError, ValueError):  # How JAX says that an op has no reverse-mode rule.
            calls.clear()
            return _bare(results), None
        return _bare(results), [
            np.zeros_like(t.value) if t.gradient is None else conjugate(t.gradient) for t in leaves
        ]
