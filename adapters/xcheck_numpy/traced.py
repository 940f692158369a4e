"""Arrays that write a tape as NumPy computes with them."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from threading import get_ident
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from xcheck.tape.data import Array, Node
from xcheck.tape.frames import calling_lines
from xcheck.tape.live import Recording
from xcheck_numpy.calls import NARROW, Call, Operand, each_leaf, is_array, map_leaves

# A loop over elements would fill the memory with a tape that explains nothing.
_MOST_NODES = 10_000
_MOST_BYTES = 2**30

_CHANGING_FUNCTIONS = (np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal)
_CHANGING_METHODS = ("fill", "put", "sort", "partition")
# NumPy dispatches neither its constructors nor a function of a list of arrays.
_UNDISPATCHED = (
    *("array", "asarray", "asanyarray", "ascontiguousarray"),
    *("mean", "nanmean", "average", "median", "std", "var", "sum", "nansum", "prod", "max", "min"),
)
# A plain array could not take traced values or indices.
_BUFFERS = ("zeros", "ones", "empty", "full", "eye")


class Untraceable(Exception):
    """The function is better recorded as a whole."""


@dataclass
class Tracer:
    recording: Recording = field(default_factory=Recording)
    read_out: list[tuple[int, int, str]] = field(default_factory=list)
    """As `Tape.escapes`, for tensors of any dtype."""
    size: int = 0

    def tensor(self, data: Any) -> int:
        narrow = data.dtype.name if data.dtype.name in NARROW else None
        return self.recording.tensor(np.array(data, np.float32 if narrow else None), narrow)

    def call(self, op: str, function: Callable[..., Any], args: Any, kwargs: Any, changed: Any = None) -> Any:
        """Makes a call and records it. `changed` is the argument, if any, that it writes to."""
        operands: list[Traced] = []
        written: dict[int, int] = {}
        targets = list(each_leaf((changed, kwargs.get("out"))))

        def extract(leaf: Any) -> Any:
            if not isinstance(leaf, Traced) and not is_array(leaf):
                return leaf
            if id(leaf) in written:  # As in `np.clip(x, 0, 1, out=x)`.
                return Operand(written[id(leaf)])
            if any(leaf is target for target in targets):
                written[id(leaf)] = len(operands)
            operands.append(self.adopt(leaf))
            return Operand(len(operands) - 1)

        template = map_leaves((tuple(args), dict(kwargs)), extract)
        call = Call(op, function, template[0], template[1], tuple(written.values()))
        inputs = tuple(operand.current() for operand in operands)
        result = call([operand.live for operand in operands])
        if written:
            outputs = [operands[at] for at in call.written]
            for output, tensor in zip(outputs, self.node(call, operands, inputs, outputs), strict=True):
                output.assign(tensor)
            return map_leaves(result, lambda leaf: next((x for x in outputs if x.live is leaf), leaf))
        result = map_leaves(result, lambda leaf: Traced(self, leaf, -1) if is_array(leaf) else leaf)
        outputs = [leaf for leaf in each_leaf(result) if isinstance(leaf, Traced)]
        for at, tensor in enumerate(self.node(call, operands, inputs, outputs) if outputs else ()):
            outputs[at].tensor = tensor
            if operands and np.may_share_memory(outputs[at].live, operands[0].live):
                rest = [operand.live.copy() for operand in operands[1:]]
                outputs[at].origin = _View(operands[0], inputs[0], partial(_take_view, call, rest, at))
        return result

    def adopt(self, leaf: Any) -> "Traced":
        """A plain array becomes a constant."""
        if not isinstance(leaf, Traced):
            return Traced(self, leaf, self.tensor(leaf))
        if leaf.tracer is not self:  # The function kept it from an earlier call.
            raise Untraceable
        return leaf

    def node(
        self, call: Call, operands: "list[Traced]", inputs: tuple[int, ...], results: "list[Traced]"
    ) -> tuple[int, ...]:
        self.size += sum(result.live.nbytes for result in results)
        if len(self.recording.nodes) >= _MOST_NODES or self.size > _MOST_BYTES:
            raise Untraceable
        if any(x.live.dtype.kind in "OSUMmT" for x in (*operands, *results)):
            raise Untraceable
        outputs = tuple(self.tensor(result.live) for result in results)
        kind = call.kind(operands, results)
        node = Node(call.op, kind, inputs, outputs, call.scalars(), lines=calling_lines())
        self.recording.add(node, call.step)
        return outputs

    @contextmanager
    def following(self, namespace: dict[str, Any]) -> Iterator[None]:
        """Keeps `np.asarray(x)`, `np.mean([a, b])` and writes into `np.zeros(n)` on the tape.

        Only one module's name for NumPy is replaced: compiled code would crash on a traced array.
        """
        followed = ModuleType("numpy")
        vars(followed).update(vars(np))
        vars(followed).update({name: self._followed(name) for name in (*_UNDISPATCHED, *_BUFFERS)})
        names = [name for name, value in namespace.items() if value is np]
        namespace.update(dict.fromkeys(names, followed))
        try:
            yield
        finally:
            namespace.update(dict.fromkeys(names, np))

    def _followed(self, name: str) -> Callable[..., Any]:
        function, thread = getattr(np, name), get_ident()

        @wraps(function)
        def follow(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(leaf, Traced) for leaf in each_leaf(args)):
                return self.call(name, function, args, kwargs)
            result = function(*args, **kwargs)
            return self.adopt(result) if name in _BUFFERS and get_ident() == thread else result

        return follow


@dataclass(frozen=True)
class _View:
    base: "Traced"
    seen: int
    """The base's tensor when the view's own was last right."""
    take: Callable[[Array], Array]


def _take_view(call: Call, rest: list[Any], at: int, base: Array) -> Array:
    view: Array = [leaf for leaf in each_leaf(call([base, *rest])) if is_array(leaf)][at]
    return view


def _write_view(take: Callable[[Array], Array], base: Array, view: Array) -> None:
    base.flat[take(np.arange(base.size, dtype=np.float64).reshape(base.shape)).astype(np.intp)] = view


def _reading(convert: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: "Traced", *args: Any, **kwargs: Any) -> Any:
        lines = calling_lines()
        escape = self.current(), lines[0] if lines else ""
        self.tracer.read_out.append((len(self.tracer.recording.nodes), *escape))
        return convert(self.live, *args, **kwargs)

    return read


class Traced(NDArrayOperatorsMixin):
    """A real array or scalar, which NumPy computes with, and the tensor that holds its value now."""

    __slots__ = ("live", "origin", "tensor", "tracer")

    def __init__(self, tracer: Tracer, live: Any, tensor: int) -> None:
        self.tracer, self.live, self.tensor = tracer, live, tensor
        self.origin: _View | None = None

    def current(self) -> int:
        """A view is taken again if its base has been written to."""
        if (view := self.origin) and (base := view.base.current()) != view.seen:
            call = Call("getitem", view.take, (Operand(0),), {})
            (self.tensor,) = self.tracer.node(call, [view.base], (base,), [self])
            self.origin = replace(view, seen=base)
        return self.tensor

    def assign(self, tensor: int) -> None:
        """After a write to `live`, which for a view is also a write to its base."""
        self.tensor = tensor
        if view := self.origin:
            call = Call("setitem", partial(_write_view, view.take), (Operand(0), Operand(1)), {}, (0,))
            (base,) = self.tracer.node(call, [view.base, self], (view.seen, tensor), [view.base])
            view.base.assign(base)
            self.origin = replace(view, seen=base)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            changed = inputs[0] if method == "at" else None
            return self.tracer.call(
                f"{ufunc.__name__}.{method}", getattr(ufunc, method), inputs, kwargs, changed
            )
        arrays = [self._listed(x) if isinstance(x, list | tuple) else x for x in inputs]
        if "out" not in kwargs or "where" in kwargs or ufunc.nout > 1:
            return self.tracer.call(ufunc.__name__, ufunc, arrays, kwargs)
        # `x -= y` is recorded as `x - y`, so that it reads like any other subtraction.
        (out,) = kwargs.pop("out")
        result = self.tracer.call(ufunc.__name__, ufunc, arrays, kwargs)
        if isinstance(out, np.generic):
            return result  # A scalar is replaced, not changed.
        target = self.tracer.adopt(out)
        target.current()
        np.copyto(target.live, result.live, kwargs.get("casting", "same_kind"))
        result = result if result.dtype == out.dtype else result.astype(out.dtype)
        spread: Any = result if result.shape == out.shape else np.broadcast_to(result, out.shape)
        target.assign(spread.tensor)
        return target

    def _listed(self, values: Any) -> Any:
        holds_traced = any(isinstance(leaf, Traced) for leaf in each_leaf(values))
        return values if holds_traced else np.asarray(values)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        changed = args[0] if function in _CHANGING_FUNCTIONS else None
        return self.tracer.call(function.__name__, function, args, kwargs, changed)

    def __getitem__(self, key: Any) -> Any:
        return self.tracer.call("getitem", operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.call("setitem", operator.setitem, (self, key, value), {}, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self.live, name)
        if name in ("T", "mT", "real", "imag"):
            return self.tracer.call(name, operator.attrgetter(name), (self,), {})
        if not callable(attribute):
            return attribute

        def method(array: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(array, name)(*args, **kwargs)

        changed = self if name in _CHANGING_METHODS else None
        return lambda *args, **kwargs: self.tracer.call(name, method, (self, *args), kwargs, changed)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes the user's `isinstance(x, np.ndarray)`."""
        return type(self.live)

    def __copy__(self, memo: object = None) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __len__(self) -> int:
        return len(self.live)

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.live)

    def __hash__(self) -> int:
        return hash(self.live)

    def __format__(self, spec: str) -> str:
        return format(self.live, spec)

    def __repr__(self) -> str:
        return str(self.live)

    __array__ = _reading(np.array)
    __float__ = _reading(float)
    __int__ = _reading(int)
    __index__ = _reading(operator.index)
    __round__ = _reading(round)
    item = _reading(lambda live, *args: live.item(*args))
    tolist = _reading(lambda live: live.tolist())
