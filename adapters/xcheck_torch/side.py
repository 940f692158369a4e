"""A PyTorch module or function as a side."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xcheck.tape.data import Array, Tape, Weight
from xcheck.tape.frames import call_users, failure_of, is_out_of_memory
from xcheck.tape.live import Mode, Recording, Replayer
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import About, Backward, Exported, Gradients, Inputs, Replay, Replayed
from xcheck.tape.trees import leaves, map_inputs
from xcheck_torch import checkpoints, flags
from xcheck_torch.ledger import Ledger
from xcheck_torch.places import Place, Places
from xcheck_torch.precision import Setting
from xcheck_torch.private import Widening
from xcheck_torch.recorder import Recorder
from xcheck_torch.state import State
from xcheck_torch.tensors import to_array, to_tensor, wide_dtype

_NUMBERS = (bool, int, float, np.number, np.bool_, np.ndarray)
_EDGE = Place("", ())
_PRODUCTS = ("matmul", "conv", "attention", "rnn")


class TorchSide(Replayer):
    def __init__(self, model: Callable[..., Any], device: torch.device | None = None) -> None:
        """The model is moved to `device` for good; without one it stays where it is."""
        self.model = model
        self.state = State(model)
        if device:
            self.state.root.to(device)
        self._device = device or next((t.device for t in self.state.tensors().values()), torch.device("cpu"))
        self.setting = Setting(Precision(), self._device)
        self._sealed = False
        self._mode = Mode(wide=False, unrounded=False)
        self.recording = Recording()

    def about(self) -> About:
        modules = list(self.state.root.modules())
        device = self._device
        with self.setting.flagged():
            in_force = flags.in_force(device)
        return About(
            "torch",
            str(torch.__version__).partition("+")[0],
            f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device),
            training=any(map(_is_training, modules)),
            channels_first=True if isinstance(self.model, nn.Module) or len(modules) > 1 else None,
            precision=self.setting.name(self.state.root.parameters()),
            emulated=self.setting.emulated,
            flags=in_force,
        )

    def use(self, precision: Precision) -> None:
        self.setting = Setting(precision, self._device)

    def weights(self) -> dict[str, Weight]:
        return self.state.weights()

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        with self.lent(weights), self.setting.running(), torch.no_grad():
            results = self._call(map_inputs(inputs, lambda _, array: self.input(array, keeps_float64=True)))
            return {
                name: to_array(leaf, copy=True) if isinstance(leaf, Tensor) else np.array(leaf)
                for name, leaf in results.items()
                if isinstance(leaf, (Tensor, *_NUMBERS))
            }

    def backward(self, inputs: Inputs, weights: Mapping[str, Array], asked: Backward) -> Gradients:
        sources: dict[str, Tensor] = {}

        def enter(name: str, array: Array) -> Tensor:
            sources[name] = self.input(array, keeps_float64=True).requires_grad_(name in asked.inputs)
            return sources[name].clone()  # The model may write to its input.

        with torch.inference_mode(False), self.lent(weights), self.setting.running(), torch.enable_grad():
            tensors = self.state.tensors()
            learned = [tensors[name].requires_grad_() for name in asked.weights]
            try:
                results = self._call(map_inputs(inputs, enter))
            except Exception as error:  # It reads tensors into NumPy, say, or writes to its weights.
                if is_out_of_memory(error):
                    raise
                return Gradients()
            at = [*map(sources.__getitem__, asked.inputs), *learned]
            try:
                # Not `autograd.grad`, which leaves out the hooks on accumulation, and breaks checkpointing.
                if (
                    total := _projected(map(results.get, asked.cotangents), asked.cotangents.values())
                ) is not None:
                    call_users(total.backward)
            except Exception as error:
                return Gradients(failure=failure_of(error))
            return Gradients(tuple(to_array(torch.zeros_like(t) if t.grad is None else t.grad) for t in at))

    def _call(self, given: Inputs) -> dict[str, Any]:
        for module in self.state.root.modules():
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False  # That path zeroes padded positions by design.
        return leaves(call_users(self.model, *given.args, **given.kwargs))

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        ledger = Ledger()
        recording = ledger.recording
        own = {name: weight.value for name, weight in self.weights().items() if name not in weights}
        is_cast = any(self.setting.stored(t.dtype) != t.dtype for t in self.state.tensors().values())
        with torch.inference_mode(False), self.lent(weights):
            given = self.enter(
                ledger, inputs, self.state.tensors(), {} if is_cast else own, keeps_float64=True
            )
            result = self.listen(Recorder(ledger, Places(self.state.paths())), self.model, given)
            for name, leaf in leaves(result).items():
                if isinstance(leaf, Tensor):
                    recording.outputs[name] = ledger.read(leaf, _EDGE)
                elif isinstance(leaf, _NUMBERS):
                    recording.outputs[name] = recording.tensor(np.array(leaf))
                else:
                    recording.unseen.append(f"the output {name!r}, a {type(leaf).__name__}")
        return recording.tape()

    def lent(self, weights: Mapping[str, Array]) -> AbstractContextManager[None]:
        return self.state.lent(weights, self.setting.stored)

    def enter(
        self,
        ledger: Ledger,
        inputs: Inputs,
        weights: Mapping[str, Tensor],
        values: Mapping[str, Array],
        keeps_float64: bool = False,
    ) -> Inputs:
        """Start a tape with the inputs and weights. `values` spare the copies of some weights."""
        self.recording = recording = ledger.recording

        def enter(name: str, array: Array) -> Tensor:
            tensor = self.input(array, keeps_float64)
            recording.inputs[name] = ledger.read(tensor, _EDGE)
            return tensor

        given = map_inputs(inputs, enter)
        for name, tensor in weights.items():
            recording.weights[name] = ledger.bind(
                tensor, ledger.number(tensor, values.get(name)), _EDGE
            ).number
        return given

    def listen(self, recorder: Recorder, function: Callable[..., Any], given: Inputs) -> Any:
        """The result of the recorded call, or None if it fails."""
        recording, result = self.recording, None
        try:
            with self.setting.running(), recorder.listening():
                result = call_users(function, *given.args, **given.kwargs)
        except Exception as error:
            recording.failure = failure_of(error, recorder.places.path)
        self._sealed = recorder.sealed
        if self.setting.precision.mode == "tf32":  # The same op of another side may not round.
            recording.nodes = [
                replace(n, complete=n.complete and n.kind not in _PRODUCTS) for n in recording.nodes
            ]
        return result

    def export(self, weights: Mapping[str, Array], path: Path) -> Exported:
        return checkpoints.export(self.state, weights, path)

    def input(self, array: Array, keeps_float64: bool = False) -> Tensor:
        """A float input takes the dtype of the parameters."""
        tensor = to_tensor(array)
        dtype = tensor.dtype
        is_kept = keeps_float64 and self.setting.stored(dtype) == torch.float64
        if dtype.is_floating_point and not is_kept:
            used = {p.dtype for p in self.state.root.parameters() if p.is_floating_point()}
            dtype = used.pop() if len(used) == 1 else self.setting.stored(dtype)
        elif array.dtype.kind in "iu" and array.dtype.itemsize > 1:
            dtype = torch.int64  # Many ops take no other indices. Bytes stay, as images do.
        return tensor.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def native(self, value: Array, narrow: str | None, mode: Mode) -> Tensor:
        tensor = to_tensor(value)
        dtype = wide_dtype(tensor.dtype) if mode.wide else getattr(torch, narrow) if narrow else tensor.dtype
        return tensor.to(self._device, dtype)

    def array(self, tensor: Tensor) -> Array:
        return to_array(tensor)

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        with self.setting.flagged():
            return super().replay(replays)

    @contextmanager
    def replaying(self, mode: Mode) -> Iterator[None]:
        self._mode, default = mode, torch.get_default_dtype()
        try:
            # Factories, and arithmetic on integers, return the default dtype.
            torch.set_default_dtype(torch.float64 if mode.wide else default)
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                nullcontext() if mode.wide else self.setting.computing(),
            ):
                yield
        finally:
            torch.set_default_dtype(default)

    def pull_back(
        self, function: Callable[[Sequence[Any]], list[Any]], at: list[Any], cotangents: Sequence[Array]
    ) -> tuple[list[Any], list[Any] | None]:
        at = [tensor.detach().requires_grad_() for tensor in at]
        with torch.enable_grad():
            values = function(at)
            total = _projected(values, cotangents)
        if total is None:
            return values, [torch.zeros_like(tensor) for tensor in at]
        try:
            with Widening(self._mode.unrounded) if self._sealed and self._mode.wide else nullcontext():
                return values, list(torch.autograd.grad(total, at, materialize_grads=True))
        except RuntimeError as error:  # An op has no derivative, or the user's `backward` fails.
            if is_out_of_memory(error):
                raise
            return values, None


def _projected(values: Iterable[Any], cotangents: Iterable[Array]) -> Tensor | None:
    """A scalar with these cotangents. Passing them to autograd would import sympy."""
    terms = [
        (value * to_tensor(cotangent).to(value.device, value.dtype).conj()).sum().real
        for value, cotangent in zip(values, cotangents, strict=True)
        if isinstance(value, Tensor) and value.requires_grad
    ]
    return sum(terms[1:], terms[0]) if terms else None


def _is_training(module: nn.Module) -> bool:
    """Whether the layer computes something else than it does after `eval()`."""
    if not getattr(module, "training", False):
        return False
    name = getattr(module, "original_name", type(module).__name__)
    if "Drop" in name:
        return bool(getattr(module, "p", getattr(module, "drop_prob", True)))
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return bool(module.dropout)
    return getattr(module, "running_mean", None) is not None or isinstance(module, nn.RReLU)
