"""Which number on the tape each live tensor has, as in-place ops write through its aliases."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from xcheck.tape.data import Array, Kind, Node, Role
from xcheck.tape.live import Recording, Step
from xcheck_torch import steps
from xcheck_torch.places import Place
from xcheck_torch.private import unbatched
from xcheck_torch.tensors import dtype_name, is_narrow, to_array

_T = TypeVar("_T")


class _ByIdentity(Generic[_T]):
    """Keeps no key alive, so that activations are freed as usual."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Any], _T]] = {}

    def get(self, key: object) -> _T | None:
        item = self._items.get(id(key))
        return item[1] if item and item[0]() is key else None

    def set(self, key: object, value: _T) -> _T:
        self._items[id(key)] = (weakref.ref(key), value)
        return value


@dataclass(frozen=True)
class _Write:
    number: int
    layout: tuple[Any, ...]
    dtype: torch.dtype
    family: object
    """That of the tensor written to; None if autograd did not see the write."""
    place: Place


@dataclass
class Entry:
    number: int
    writes: list[_Write]
    """The history of its memory, which its aliases share."""
    seen: int
    """How many of those writes `number` includes."""
    family: object = field(default_factory=object)
    """Shared by the aliases that autograd knows to be views of each other."""
    no_grad: Place | None = None
    """Where it was made without gradients. It is detached once it is read outside such a region."""
    pending: Callable[[], int] | None = None
    """Records a side effect on it, which matters only if it is read again."""

    def mark(self, tensor: Tensor, place: Place, grad: bool) -> None:
        """Note the grad mode in which the tensor was made."""
        self.no_grad = None if grad or not (tensor.is_floating_point() or tensor.is_complex()) else place


class Ledger:
    def __init__(self) -> None:
        self.recording = Recording()
        self._entries: _ByIdentity[Entry] = _ByIdentity()
        self._memories: _ByIdentity[list[_Write]] = _ByIdentity()
        self._exposed: dict[int, tuple[list[_Write], Place]] = {}

    def expose(self, tensor: Tensor, place: Place) -> None:
        """NumPy now shares the tensor's memory, and may write to it unseen. What it writes is a constant."""
        writes = self._writes(tensor)
        self._exposed[id(writes)] = writes, place

    def entry(self, tensor: Tensor) -> Entry | None:
        return self._entries.get(tensor)

    def miss(self, what: str, place: Place) -> None:
        self.recording.unseen.append(f"{what} at {place.lines[0]}" if place.lines else what)

    def can_hold(self, tensors: Sequence[Tensor], place: Place) -> bool:
        if odd := any(tensor.is_nested or tensor.is_quantized or tensor.is_meta for tensor in tensors):
            self.miss("the ops on nested, quantized or meta tensors", place)
        return not odd

    def are_aliases(self, first: Tensor, second: Tensor) -> bool:
        return self._writes(first) is self._writes(second)

    def number(self, tensor: Tensor, value: Array | None = None) -> int:
        """A new number for the tensor's present value; `value` spares the copy."""
        if value is None:
            value = to_array(unbatched(tensor)[0], copy=True)
        return self.recording.tensor(value, dtype_name(tensor.dtype) if is_narrow(tensor.dtype) else None)

    def add(
        self,
        op: str,
        kind: Kind,
        inputs: Sequence[int],
        outputs: Sequence[int],
        step: Step,
        place: Place,
        args: Mapping[str, Any] | None = None,
        roles: tuple[Role, ...] = (),
        complete: bool = False,
    ) -> None:
        where = (place.path, place.lines, place.built)
        self.recording.add(
            Node(op, kind, tuple(inputs), tuple(outputs), args or {}, roles, *where, complete, place.outside),
            step,
        )

    def bind(self, tensor: Tensor, number: int, place: Place, parents: Sequence[Tensor] = ()) -> Entry:
        """Enter a new tensor, which may be a view of one of `parents`."""
        writes = self._writes(tensor)
        entry = self._entries.set(tensor, Entry(number, writes, max(len(writes), 1)))
        if not writes:
            writes.append(_write(tensor, number, entry.family, place))
        for parent in map(self.entry, parents):
            if parent and parent.writes is writes:
                entry.family = parent.family
        return entry

    def write(self, tensor: Tensor, number: int, place: Place, tracked: bool) -> Entry:
        """Note that an op has changed the tensor in place; autograd follows only a `tracked` write."""
        entry = self.entry(tensor) or self.bind(tensor, number, place)
        entry.number, entry.writes = number, self._writes(tensor)
        entry.writes.append(_write(tensor, number, entry.family if tracked else None, place))
        entry.seen = len(entry.writes)
        return entry

    def read(self, tensor: Tensor, place: Place, grad: bool = True) -> int:
        entry = self.entry(tensor) or self._adopt(tensor, place)
        if entry.pending:
            entry.number, entry.pending = entry.pending(), None
        exposure = entry.seen == len(entry.writes) and self._exposed.get(id(entry.writes))
        if exposure and not np.array_equal(to_array(tensor), self.recording.values[entry.number], True):
            self.write(tensor, self.number(tensor), exposure[1], tracked=False)
        if entry.no_grad and grad:
            self._detach(entry, "no_grad", entry.no_grad)
        if entry.seen < len(entry.writes):
            own = _write(tensor, entry.number, entry.family, place)
            entry.number = self._gather(tensor, [own, *entry.writes[entry.seen :]], entry.family)
            entry.seen = len(entry.writes)
        return entry.number

    def restride(self, tensor: Tensor, base: Tensor, place: Place) -> Entry:
        """Enter a view that addresses its memory directly."""
        self.read(base, place)
        entry = self.bind(tensor, -1, place, [base])
        entry.number = self._gather(tensor, entry.writes, entry.family, place)
        return entry

    def _adopt(self, tensor: Tensor, place: Place) -> Entry:
        """A tensor that no op returned is a constant, or an alias such as `nn.Parameter(x)` makes."""
        if tensor.grad_fn is not None:
            self.miss("how the weights gave a tensor that is read", place)
        writes = self._writes(tensor)
        if not writes:
            if isinstance(tensor, nn.Parameter):
                self.miss("a parameter that the model does not register, which is read", place)
            return self.bind(tensor, self.number(tensor), place)
        entry = self.bind(tensor, self._gather(tensor, writes, None, place), place)
        if tensor.is_floating_point():
            self._detach(entry, "detach", place)
        return entry

    def _detach(self, entry: Entry, op: str, place: Place) -> None:
        source, recording = entry.number, self.recording
        entry.number = recording.tensor(recording.values[source], recording.narrow.get(source))
        entry.no_grad = None
        self.add(op, "detach", [source], [entry.number], steps.detached, place, complete=True)

    def _gather(
        self, tensor: Tensor, writes: list[_Write], family: object, place: Place | None = None
    ) -> int:
        """Record that each element of `tensor` comes from the last of `writes` to its address."""
        if any(write.dtype != tensor.dtype for write in writes):
            self.miss("a write through a view of another dtype", writes[-1].place)
            return self.number(tensor)
        sizes = [self.recording.values[write.number].size for write in writes]
        addresses = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())

        def origins(chosen: Sequence[int]) -> Tensor:
            owner = torch.full_like(addresses, -1)
            for n in chosen:
                owner[addresses.as_strided(*writes[n].layout).flatten()] = torch.arange(sizes[n]) + sum(
                    sizes[:n]
                )
            return owner.as_strided(*_layout(tensor)).contiguous()

        values = origins(range(len(writes)))
        if (values < 0).any():  # Another part of a constant's memory.
            return self.number(tensor)
        if place is None and (values < sizes[0]).all():
            return writes[0].number
        gradients = origins([n for n, write in enumerate(writes) if n == 0 or write.family is family])
        number = self.number(tensor)
        used, step = steps.gathering(sizes, values, values if (gradients < 0).any() else gradients)
        self.add("alias", "move", [writes[n].number for n in used], [number], step, place or writes[-1].place)
        return number

    def _writes(self, tensor: Tensor) -> list[_Write]:
        if tensor.layout != torch.strided or unbatched(tensor)[1]:
            return []
        storage = tensor.untyped_storage()
        return self._memories.get(storage) or self._memories.set(storage, [])


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return (tensor.shape, tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else ()


def _write(tensor: Tensor, number: int, family: object, place: Place) -> _Write:
    return _Write(number, _layout(tensor), tensor.dtype, family, place)
