"""A PyTorch module or function as a side."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Tape, Weight
from xcheck.tape.frames import call_users, failure_of
from xcheck.tape.live import Mode, Recording, Replayer
from xcheck.tape.protocol import About, Inputs
from xcheck.tape.trees import leaves, map_inputs
from xcheck_torch.ledger import Ledger
from xcheck_torch.places import Place, Places
from xcheck_torch.private import Widening
from xcheck_torch.recorder import Recorder
from xcheck_torch.state import State
from xcheck_torch.tensors import to_array, to_tensor, wide_dtype

_NUMBERS = (bool, int, float, np.number, np.bool_, np.ndarray)
_EDGE = Place("", ())


class TorchSide(Replayer):
    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = model
        self._state = State(model)
        self._device = next((t.device for t in self._state.tensors().values()), torch.device("cpu"))
        self._sealed = False
        self._mode = Mode(wide=False, unrounded=False)
        self.recording = Recording()

    def about(self) -> About:
        modules = list(self._state.root.modules())
        return About(
            "torch",
            str(torch.__version__).partition("+")[0],
            str(self._device),
            training=any(map(_is_training, modules)),
            channels_first=True if isinstance(self._model, nn.Module) or len(modules) > 1 else None,
        )

    def weights(self) -> dict[str, Weight]:
        return self._state.weights()

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        with self._state.lent(weights), torch.no_grad():
            for module in self._state.root.modules():
                if isinstance(module, nn.TransformerEncoder):
                    module.use_nested_tensor = False  # That path zeroes padded positions by design.
            given = map_inputs(inputs, lambda _, array: self._input(array))
            result = call_users(self._model, *given.args, **given.kwargs)
            return {
                name: to_array(leaf, copy=True) if isinstance(leaf, Tensor) else np.array(leaf)
                for name, leaf in leaves(result).items()
                if isinstance(leaf, (Tensor, *_NUMBERS))
            }

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        ledger, places = Ledger(), Places(self._state.paths())
        recorder = Recorder(ledger, places)
        self.recording = recording = ledger.recording
        own = self.weights()

        def enter(name: str, array: Array) -> Tensor:
            tensor = self._input(array)
            recording.inputs[name] = ledger.read(tensor, _EDGE)
            return tensor

        with torch.inference_mode(False), self._state.lent(weights):
            given = map_inputs(inputs, enter)
            for name, tensor in self._state.tensors().items():
                number = ledger.number(tensor, None if name in weights else own[name].value)
                recording.weights[name] = ledger.bind(tensor, number, _EDGE).number
            try:
                with recorder.listening():
                    result = call_users(self._model, *given.args, **given.kwargs)
            except Exception as error:
                recording.failure = failure_of(error, places.path)
                result = None
            for name, leaf in leaves(result).items():
                if isinstance(leaf, Tensor):
                    recording.outputs[name] = ledger.read(leaf, _EDGE)
                elif isinstance(leaf, _NUMBERS):
                    recording.outputs[name] = recording.tensor(np.array(leaf))
                else:
                    recording.unseen.append(f"the output {name!r}, a {type(leaf).__name__}")
        self._sealed = recorder.sealed
        return recording.tape()

    def export(self, weights: Mapping[str, Array], path: Path) -> str:
        from safetensors.torch import save_file

        with self._state.lent(weights):
            state = self._state.root.state_dict()
            if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
                raise XcheckError(f"a safetensors file cannot hold {others[0]!r}, which is not a tensor")
            # Copies, because the format refuses tied tensors and a strict load needs every name.
            save_file({name: t.to("cpu", copy=True).contiguous() for name, t in state.items()}, path)
        return f"from safetensors.torch import load_file\n\nmodel.load_state_dict(load_file({str(path)!r}))"

    def _input(self, array: Array) -> Tensor:
        tensor = to_tensor(array)
        dtype = tensor.dtype
        if dtype.is_floating_point:
            used = {p.dtype for p in self._state.root.parameters() if p.is_floating_point()}
            dtype = used.pop() if len(used) == 1 else dtype
        elif array.dtype.kind in "iu" and array.dtype.itemsize > 1:
            dtype = torch.int64  # Many ops take no other indices. Bytes stay, as images do.
        return tensor.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def native(self, value: Array, narrow: str | None, mode: Mode) -> Tensor:
        tensor = to_tensor(value)
        dtype = wide_dtype(tensor.dtype) if mode.wide else getattr(torch, narrow) if narrow else tensor.dtype
        return tensor.to(self._device, dtype)

    def array(self, tensor: Tensor) -> Array:
        return to_array(tensor)

    @contextmanager
    def replaying(self, mode: Mode) -> Iterator[None]:
        self._mode, default = mode, torch.get_default_dtype()
        try:
            # Factories, and arithmetic on integers, return the default dtype.
            torch.set_default_dtype(torch.float64 if mode.wide else default)
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            torch.set_default_dtype(default)

    def pull_back(
        self, function: Callable[[Sequence[Any]], list[Any]], at: list[Any], cotangents: Sequence[Array]
    ) -> tuple[list[Any], list[Any] | None]:
        at = [tensor.detach().requires_grad_() for tensor in at]
        with torch.enable_grad():
            values = function(at)
            # Passing the cotangents to `autograd.grad` would import sympy.
            terms = [
                (value * to_tensor(cotangent).to(value.device, value.dtype).conj()).sum().real
                for value, cotangent in zip(values, cotangents, strict=True)
                if value.requires_grad
            ]
            total = sum(terms)
        if not terms:
            return values, [torch.zeros_like(tensor) for tensor in at]
        try:
            with Widening(self._mode.unrounded) if self._sealed and self._mode.wide else nullcontext():
                return values, list(torch.autograd.grad(total, at, materialize_grads=True))
        except RuntimeError:  # An op has no derivative, or the user's `backward` fails.
            return values, None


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
