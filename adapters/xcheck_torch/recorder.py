"""Listening to one eager call, and handing each op to the code that records its sort.

Grad mode is on around the ops, so that the model's own `no_grad` regions show. It is off inside each op,
so that code which only works for inference works here too.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from xcheck_torch import private
from xcheck_torch.calls import name_of
from xcheck_torch.catalogue import BOOKKEEPING, KINDS, QUERIES
from xcheck_torch.derivatives import record_derivative, record_hook
from xcheck_torch.ledger import Ledger
from xcheck_torch.opened import opened
from xcheck_torch.ops import record_op
from xcheck_torch.places import Places
from xcheck_torch.sealed import Sealed, record_rebatching, record_sealed

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class Recorder(TorchFunctionMode):
    def __init__(self, ledger: Ledger, places: Places) -> None:
        super().__init__()
        self.ledger, self.places = ledger, places
        self._thread = threading.get_ident()
        self._busy = False
        self._autograd = False  # The model asked for gradients of its own, so its ops must track them.
        self.sealed = False
        """Some node runs the user's own code when it is replayed."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(private.uncompiled())
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            stack.enter_context(private.intercepting(self._intercept, self._missed))
            stack.enter_context(self.places.following())
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self)
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: _Args = (), kwargs: _Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        op, _ = name_of(func)
        if op in QUERIES:
            return func(*args, **kwargs)
        if inside := opened(func, op, args, kwargs):
            with self:
                return inside()
        grad = torch.is_grad_enabled()
        self._autograd |= op in BOOKKEEPING or bool(kwargs.get("requires_grad"))
        self._busy = True
        try:
            with torch.set_grad_enabled(grad and self._autograd):
                return (
                    func(*args, **kwargs) if op in BOOKKEEPING else self._record(func, op, args, kwargs, grad)
                )
        finally:
            self._busy = False

    def _record(self, func: Any, op: str, args: _Args, kwargs: _Kwargs, grad: bool) -> Any:
        reads_weights = KINDS.get(op) in ("matmul", "conv", "norm", "rnn") or op == "embedding"
        place = self.places.here(reads_weights=reads_weights)
        if private.is_custom_op(func):
            func = Sealed(op, "other", func)
        is_sealed = isinstance(func, Sealed)
        if func is torch.autograd.grad and not (
            kwargs.get("is_grads_batched") or private.is_differentiating()
        ):
            return record_derivative(self.ledger, func, args, kwargs, place, grad)
        if op == "register_hook" and not args[0].is_leaf:
            record_hook(self.ledger, args[0], args[1], place)
        if op in ("grad", "backward") or private.is_differentiating():
            self.ledger.miss("the derivative taken", place)
            return (func.function if is_sealed else func)(*args, **kwargs)
        if not is_sealed:
            return record_op(self.ledger, func, args, kwargs, place, grad)
        if func.kind == "move":
            return record_rebatching(self.ledger, func, args, place, grad)
        self.sealed = True
        return record_sealed(self.ledger, func, args, kwargs, place, grad)

    def _missed(self, name: str) -> None:
        if not self._busy and threading.get_ident() == self._thread:
            self.ledger.miss(f"the gradient of `{name}`, through an alias of its `apply`", self.places.here())

    def _intercept(
        self, sort: str, callee: Any, real: Callable[..., Any], args: _Args, kwargs: _Kwargs
    ) -> Any:
        if self._busy or threading.get_ident() != self._thread:
            return real(*args, **kwargs)
        if sort == "function" and "checkpoint" in callee.__name__.lower() and args and callable(args[0]):
            # It only saves memory: record the ops of its function, which get gradients on a second run.
            grad = torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
            return real(grad(lambda *a, **k: args[0](*a, **k)), *args[1:], **kwargs)
        if sort == "function":
            sealed = Sealed(callee.__name__, "other", real)
        elif sort == "script":
            sealed = Sealed(callee.name, "opaque", real, private.script_state(callee))
        else:
            sealed = Sealed(sort, "move", real)
        return sealed(*args, **kwargs)
