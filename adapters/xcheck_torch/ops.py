"""Recording one of PyTorch's own ops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xcheck.tape.data import Array, Kind
from xcheck.tape.live import Step
from xcheck_torch import steps
from xcheck_torch.calls import Call, Slot, name_of, plain, take_apart
from xcheck_torch.catalogue import ESCAPES, KINDS, UNINITIALISED
from xcheck_torch.draws import probability, record_mask
from xcheck_torch.ledger import Ledger
from xcheck_torch.places import Place
from xcheck_torch.private import unbatched
from xcheck_torch.roles import kind_of, roles_of
from xcheck_torch.snapshots import Rng, has_drawn, rng_state
from xcheck_torch.tensors import dtype_name, tensors_in, to_tensor

_LARGE = 1 << 16


def record_op(
    ledger: Ledger, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place, grad: bool
) -> Any:
    """Run the op and return its result. `grad` is the grad mode in which the model called it."""
    op, in_place = name_of(func)
    call, operands = take_apart(func, op, args, {k: v for k, v in kwargs.items() if k != "out"})
    if not ledger.can_hold(operands, place):
        return func(*args, **kwargs)
    named = call.named()
    kind = kind_of(op, named)
    is_idle = KINDS.get(op) == "dropout" and kind == "move"
    in_place = (in_place or bool(named.get("inplace"))) and bool(operands) and not is_idle
    inputs = [ledger.read(operand, place, grad) for operand in operands]
    if getattr(func, "__name__", "") in ESCAPES and operands and operands[0].is_floating_point():
        ledger.recording.escape(inputs[0], place.lines[0] if place.lines else "")
    if op in ("numpy", "array", "dlpack") and operands:
        ledger.expose(operands[0], place)

    rng = rng_state()
    result = func(*args, **kwargs)
    drew = has_drawn(rng)

    results = operands[:1] if in_place or op == "set_data" else tensors_in(result)
    writes = in_place or kwargs.get("out") is not None
    # Ops such as `contiguous` and `to` return their argument when there is nothing to do.
    returned = [not writes and op != "set_data" and any(r is x for x in operands) for r in results]
    if (all(returned) and not is_idle) or not ledger.can_hold(results, place):
        return result
    if op == "as_strided" and not in_place:
        ledger.restride(result, operands[0], place).no_grad = None if grad else place
        return result
    if op in UNINITIALISED:
        result.detach().zero_()
    shared = (
        _shared(ledger, inputs[0], operands[0], results[0])
        if len(inputs) == len(results) == 1 and kind in ("move", "detach")
        else None
    )
    outputs = [ledger.number(tensor, shared) for tensor in results]
    source = ledger.entry(operands[0]) if operands else None
    # Under `no_grad`, autograd misses what is done to a tensor from outside the region, or to its views.
    is_missed = not grad and source is not None and not source.no_grad

    steps.settle(call, named)
    if kind == "dropout":
        mask, number = record_mask(ledger, call, named["p"], operands[0], rng, place)
        operands, inputs = [operands[0], mask], [inputs[0], number]
    if kind == "random":
        values = [ledger.recording.values[number] for number in outputs]
        step = steps.drawn(values, [tensor.dtype for tensor in results], results[0].device)
    else:
        step = _step(call, named, kind, in_place, operands, results, rng if drew else None)
    if in_place and is_missed:
        step = steps.untracked(step)
    levels = [unbatched(operand)[1] for operand in operands]
    roles = [
        replace(r, axes=r.axes and "b" * len(levels[r.operand]) + r.axes) for r in roles_of(op, kind, named)
    ]
    arguments, complete = ({"dtype": dtype_name(results[0].dtype)}, True) if kind == "cast" else plain(named)
    if op == "bernoulli":
        arguments |= probability(named, in_place, [ledger.recording.values[number] for number in inputs])
    is_special = drew or any(levels) or (in_place and is_missed) or kind in ("random", "dropout")
    complete &= not is_special and not torch.is_autocast_enabled(results[0].device.type)
    ledger.add(op, kind, inputs, outputs, step, place, arguments, tuple(roles), complete)

    for tensor, number, is_argument in zip(results, outputs, returned, strict=True):
        if (is_argument or (in_place and kind == "detach")) and (entry := ledger.entry(tensor)):
            entry.number = number
        elif op == "set_data":
            ledger.bind(tensor, number, place)
        elif in_place and is_missed:
            ledger.write(tensor, number, place, tracked=False)
        elif writes:
            ledger.write(tensor, number, place, tracked=True).mark(tensor, place, grad)
        else:
            parents = () if is_missed or kind == "detach" else operands
            ledger.bind(tensor, number, place, parents).mark(tensor, place, grad)
    if kind == "norm" and named.get("training", named.get("use_input_stats")):
        for slot in (named.get("running_mean"), named.get("running_var")):
            if isinstance(slot, Slot) and (entry := ledger.entry(operands[slot.operand])):
                statistic = operands[slot.operand]
                update = _last(steps.calling(call, named, kind, [slot.operand]))
                update = steps.in_both_widths(update, operands, [statistic], kind, widens=True)
                entry.pending = partial(_statistic, ledger, update, inputs, statistic, place, arguments)
    return result


def _step(
    call: Call,
    named: dict[str, Any],
    kind: Kind,
    in_place: bool,
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
    rng: Rng | None,
) -> Step:
    if kind == "detach":
        return steps.detached
    if call.op == "set_data":
        return lambda inputs, mode: [steps.overwritten(*inputs)]
    if kind == "dropout":
        step = steps.dropping(named["p"], "alpha" in call.op)
    elif KINDS.get(call.op) == "dropout" or call.op == "deepcopy":
        return steps.unchanged
    elif kind == "cast":
        step = steps.casting(results[0].dtype)
    else:
        if call.op in UNINITIALISED:
            call = replace(call, function=lambda *a, make=call.function, **k: make(*a, **k).detach().zero_())
        step = steps.calling(call, named, kind, [0] if in_place else [])
        step = steps.batched(step if rng is None else steps.seeded(step, rng), operands, results)
    reads_bits = (call.op, kind) == ("view", "other")
    draws_floats = rng is not None and call.op.startswith("fractional")  # Other ops draw alike in any width.
    return steps.in_both_widths(step, operands, results, kind, widens=not (reads_bits or draws_floats))


def _shared(ledger: Ledger, number: int, source: Tensor, view: Tensor) -> Array | None:
    """A large view, such as a transposed weight, is recorded as a view of the recorded value."""
    value = ledger.recording.values[number]
    if view is source or view.numel() < _LARGE or not ledger.are_aliases(view, source):
        return None
    if not (source.is_contiguous() and value.flags.c_contiguous and view.dtype == source.dtype):
        return None
    flat = to_tensor(value.reshape(-1)[view.storage_offset() - source.storage_offset() :])
    shared: Array = flat.as_strided(view.shape, view.stride()).numpy()
    return shared


def _last(step: Step) -> Step:
    return lambda inputs, mode: step(inputs, mode)[-1:]


def _statistic(
    ledger: Ledger, update: Step, inputs: Sequence[int], tensor: Tensor, place: Place, args: dict[str, Any]
) -> int:
    number = ledger.number(tensor)
    ledger.add("running_statistic", "other", inputs, [number], update, place, args)
    return number
