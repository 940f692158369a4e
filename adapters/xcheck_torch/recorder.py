"""Recording the ops of one eager call.

Grad mode is on around the ops, so that the model's own `no_grad` regions show. It is off inside each op,
so that code which only works for inference works here too.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, redispatch_function

from xcheck.tape.data import Kind
from xcheck.tape.live import Mode, Step
from xcheck_torch import private, steps
from xcheck_torch.calls import Call, Slot, name_of, plain, take_apart
from xcheck_torch.catalogue import BOOKKEEPING, ESCAPES, KINDS, UNINITIALISED
from xcheck_torch.ledger import Ledger, at
from xcheck_torch.places import Place, Places
from xcheck_torch.roles import kind_of, roles_of
from xcheck_torch.sealed import Sealed, Visiting, rerunning
from xcheck_torch.tensors import dtype_name, tensors_in, to_array, to_tensor

_QUERIES = frozenset({"shape", "size", "dim", "ndim", "dtype", "device", "numel", "len", "is_nested"})
_LARGE = 1 << 16
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class Recorder(TorchFunctionMode):
    def __init__(self, ledger: Ledger, places: Places) -> None:
        super().__init__()
        self._ledger, self._places = ledger, places
        self._thread = threading.get_ident()
        self._busy = False
        self._autograd = False
        self.sealed = False
        """Some node runs the user's own code when it is replayed."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # Nothing is compiled without it.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(private.intercepting(self._intercept))
            stack.enter_context(self._places.following())
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self)
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: _Args = (), kwargs: _Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        op, in_place = name_of(func)
        if op in _QUERIES or op == "set_grad_enabled":
            return func(*args, **kwargs)
        if op in ("multi_head_attention_forward", "gumbel_softmax") or kwargs.get("max_norm") is not None:
            with self:
                return redispatch_function(func, types, args, kwargs)
        grad = torch.is_grad_enabled()
        self._autograd |= op in BOOKKEEPING or bool(kwargs.get("requires_grad"))
        self._busy = True
        try:
            with torch.set_grad_enabled(grad and self._autograd):
                if isinstance(func, Sealed):
                    return self._seal(func, args, kwargs, grad)
                return self._op(func, op, in_place or bool(kwargs.get("inplace")), args, kwargs, grad)
        finally:
            self._busy = False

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
        return handle_torch_function(sealed, (), *args, **kwargs)

    def _op(self, func: Any, op: str, in_place: bool, args: _Args, kwargs: _Kwargs, grad: bool) -> Any:
        ledger = self._ledger
        if op in BOOKKEEPING:
            return func(*args, **kwargs)
        if private.is_registered_op(func):
            return self._seal(Sealed(op, "other", func), args, kwargs, grad)
        call, operands = take_apart(func, op, args, {k: v for k, v in kwargs.items() if k != "out"})
        named = call.named()
        kind = kind_of(op, named)
        place = self._places.here(
            reads_weights=kind in ("matmul", "conv", "norm", "rnn") or op == "embedding"
        )
        if not self._can_see(operands, op, place):
            return func(*args, **kwargs)
        inputs = [ledger.read(operand, place, grad) for operand in operands]
        if getattr(func, "__name__", "") in ESCAPES and operands and operands[0].is_floating_point():
            ledger.recording.escape(inputs[0], place.lines[0] if place.lines else "")
        rng = torch.get_rng_state()
        result = func(*args, **kwargs)
        if op == "set_data":
            return self._assign(operands[0], inputs, place)
        results = [operands[0]] if in_place and operands else tensors_in(result)
        if not results or not self._can_see(results, op, place):
            return result
        if op == "as_strided" and not in_place:
            ledger.restride(result, operands[0], place).no_grad = None if grad else place
            return result
        if op in UNINITIALISED:
            result.detach().zero_()
        if kind == "dropout" and not (named.get("training", named.get("train")) and named.get("p")):
            kind, in_place = "move", False
        is_same = not in_place and any(results[0] is operand for operand in operands) and len(results) == 1
        if is_same and KINDS.get(op) != "dropout":
            return result

        steps.settle(call, named)
        arguments, complete = plain(named)
        drew = not torch.equal(rng, torch.get_rng_state())
        step = self._step(call, named, kind, in_place, operands, results, rng if drew else None)
        outputs = [self._number(kind, inputs, operands, tensor) for tensor in results]
        if kind == "random":
            values = [ledger.recording.values[number] for number in outputs]
            step = steps.drawn(values, [tensor.dtype for tensor in results], results[0].device)
        entry = ledger.entry(results[0])
        keeps_gradient = bool(in_place and not grad and entry and not entry.no_grad)
        if keeps_gradient:
            step = steps.untracked(step)
        roles = roles_of(op, kind, named)
        if any(levels := [private.unbatched(operand)[1] for operand in operands]):
            roles = tuple(replace(r, axes=r.axes and "b" * len(levels[r.operand]) + r.axes) for r in roles)
        if kind == "cast":
            arguments = {"dtype": dtype_name(results[0].dtype)}
        is_plain = not (drew or keeps_gradient or any(levels) or kind in ("random", "dropout"))
        complete &= is_plain and not torch.is_autocast_enabled(results[0].device.type)
        ledger.add(op, kind, inputs, outputs, step, place, arguments, roles, complete)

        for tensor, number in zip(results, outputs, strict=True):
            if is_same or (in_place and kind == "detach"):
                assert entry
                entry.number = number
                continue
            if in_place or kwargs.get("out") is not None:
                bound = ledger.write(tensor, number, place, tracked=not keeps_gradient)
            else:
                bound = ledger.bind(tensor, number, place, operands if kind != "detach" else ())
            if not grad and not keeps_gradient and (tensor.is_floating_point() or tensor.is_complex()):
                bound.no_grad = place
        if kind == "norm" and named.get("training", named.get("use_input_stats")):
            self._defer_statistics(call, named, inputs, operands, place)
        return result

    def _step(
        self,
        call: Call,
        named: _Kwargs,
        kind: Kind,
        in_place: bool,
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        rng: Tensor | None,
    ) -> Step:
        if kind == "detach":
            return steps.detached
        if kind == "dropout":
            step = _dropping(call, named, operands[0], rng)
        elif KINDS.get(call.op) == "dropout" or call.op == "deepcopy":
            return steps.unchanged
        elif kind == "cast":
            step = steps.casting(results[0].dtype)
        else:
            if call.op in UNINITIALISED:
                call = replace(call, function=lambda *a, make=call.function, **k: make(*a, **k).zero_())
            step = steps.calling(call, named, kind, [0] if in_place else [])
            step = _as_batched(step if rng is None else steps.seeded(step, rng), operands, results)
        return steps.in_both_widths(
            step, operands, results, kind, widens=(call.op, kind) != ("view", "other")
        )

    def _number(self, kind: Kind, inputs: list[int], operands: Sequence[Tensor], result: Tensor) -> int:
        """A large view, such as a transposed weight, is recorded as a view of the recorded value."""
        if kind in ("move", "detach") and len(inputs) == 1 and result.numel() >= _LARGE:
            value, source = self._ledger.recording.values[inputs[0]], operands[0]
            is_view = result is not source and self._ledger.are_aliases(result, source)
            if (
                is_view
                and source.is_contiguous()
                and value.flags.c_contiguous
                and result.dtype == source.dtype
            ):
                flat = to_tensor(value.reshape(-1)[result.storage_offset() - source.storage_offset() :])
                return self._ledger.number(result, flat.as_strided(result.shape, result.stride()).numpy())
        return self._ledger.number(result)

    def _assign(self, tensor: Tensor, inputs: list[int], place: Place) -> None:
        number = self._ledger.number(tensor)
        self._ledger.add("data", "move", inputs, [number], lambda x, _: [steps.overwritten(*x)], place)
        self._ledger.bind(tensor, number, place)

    def _defer_statistics(
        self, call: Call, named: _Kwargs, inputs: list[int], operands: Sequence[Tensor], place: Place
    ) -> None:
        for slot in (named.get("running_mean"), named.get("running_var")):
            if isinstance(slot, Slot) and (entry := self._ledger.entry(operands[slot.operand])):

                def record(tensor: Tensor = operands[slot.operand], operand: int = slot.operand) -> int:
                    both = steps.calling(call, named, "norm", [operand])
                    number = self._ledger.number(tensor)
                    self._ledger.add(
                        "running_statistic",
                        "other",
                        inputs,
                        [number],
                        lambda x, mode: both(x, mode)[1:],
                        place,
                    )
                    return number

                entry.pending = record

    def _seal(self, sealed: Sealed, args: _Args, kwargs: _Kwargs, grad: bool) -> Any:
        ledger, place = self._ledger, self._places.here()
        call, operands = take_apart(sealed.function, "", args, kwargs)
        if not self._can_see(operands, sealed.op, place):
            return sealed.function(*args, **kwargs)
        known = {id(tensor): ledger.read(tensor, place, grad) for tensor in operands}
        if sealed.kind == "move":
            return self._rebatch(sealed, args, known[id(args[0])], place)
        captured: list[Tensor] = []

        def capture(leaf: Any, always: bool = False) -> Any:
            if isinstance(leaf, Tensor) and (always or (id(leaf) not in known and ledger.entry(leaf))):
                known[id(leaf)] = ledger.read(leaf, place, grad)
                captured.append(leaf)
            return leaf

        for tensor in {id(tensor): tensor for _, tensor in sealed.state}.values():
            capture(tensor, always=True)
        rng = torch.get_rng_state()
        with Visiting(capture), torch.jit.optimized_execution(False):
            result = sealed.function(*args, **kwargs)
        operands += captured
        inputs = [known[id(tensor)] for tensor in operands]
        written = [
            n
            for n, tensor in enumerate(operands)
            if not np.array_equal(
                to_array(private.unbatched(tensor)[0]), ledger.recording.values[inputs[n]], equal_nan=True
            )
        ]
        results = tensors_in(result)
        results += [operands[n] for n in written if not any(operands[n] is tensor for tensor in results)]
        if not results or not self._can_see(results, sealed.op, place):
            return result
        step = _as_batched(rerunning(sealed, call, captured, written), operands, results)
        drew = not torch.equal(rng, torch.get_rng_state())
        # Draws depend on the dtype, so a wide replay would not repeat them.
        step = steps.in_both_widths(
            steps.seeded(step, rng) if drew else step, operands, results, "other", not drew
        )
        outputs = [ledger.number(tensor) for tensor in results]
        ledger.add(sealed.op, sealed.kind, inputs, outputs, step, place, plain(call.named())[0])
        for tensor, number in zip(results, outputs, strict=True):
            is_written = any(tensor is operands[n] for n in written)
            entry = (
                ledger.write(tensor, number, place, grad)
                if is_written
                else ledger.bind(tensor, number, place)
            )
            entry.no_grad = None if grad or not tensor.is_floating_point() else place
        self.sealed = True
        return result

    def _rebatch(self, sealed: Sealed, args: _Args, source: int, place: Place) -> Tensor:
        """A tensor enters or leaves `vmap`, which moves the batch axis."""
        result = sealed.function(*args)
        (_, before), (whole, after) = private.unbatched(args[0]), private.unbatched(result)
        outer, shape = min(len(before), len(after)), tuple(whole.shape)
        axis = outer + (args[1] % args[0].ndim if sealed.op == "batch" else args[3] % result.ndim)
        axes = (axis, outer) if sealed.op == "batch" else (outer, axis)

        def step(inputs: Sequence[Tensor], mode: Mode) -> list[Tensor]:
            return [inputs[0].unsqueeze(axis).expand(shape) if before == after else inputs[0].movedim(*axes)]

        number = self._ledger.number(result)
        self._ledger.add("vmap", "move", [source], [number], step, place)
        self._ledger.bind(result, number, place)
        return result

    def _can_see(self, tensors: Sequence[Tensor], op: str, place: Place) -> bool:
        if op in ("grad", "backward") and self._autograd or private.is_differentiating():
            what = "the derivative taken"
        elif any(tensor.is_nested or tensor.is_quantized or tensor.is_meta for tensor in tensors):
            what = "the ops on nested, quantized or meta tensors"
        else:
            return True
        self._ledger.recording.unseen.append(f"{what} {at(place)}")
        return False


def _as_batched(step: Step, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Step:
    levels = [private.unbatched(tensor)[1] for tensor in operands]
    return steps.batched(step, levels, [private.unbatched(t)[1] for t in results]) if any(levels) else step


def _dropping(call: Call, named: _Kwargs, source: Tensor, rng: Tensor | None) -> Step:
    """Find the mask by drawing it again for ones and for zeros."""

    def again(fill: float) -> Tensor:
        with torch.random.fork_rng([]):
            if rng is not None:
                torch.set_rng_state(rng)
            return private.unbatched(call([torch.full_like(source, fill)], False))[0].detach()

    if "alpha" not in call.op:
        return steps.dropping(again(1) != 0, 1 / (1 - named["p"]) if named["p"] < 1 else 0, None)
    slope = again(1) - (shift := again(0))
    return steps.dropping(slope != 0, slope.max().item(), shift)
