"""PyTorch's implementation of `xcheck.tape.protocol.Runtime`."""

import warnings
from pathlib import Path

import torch

from xcheck.errors import XcheckError
from xcheck.tape.protocol import Side
from xcheck.tape.training import Trainer
from xcheck_torch.places import watch
from xcheck_torch.private import is_compiled
from xcheck_torch.side import TorchSide
from xcheck_torch.trainer import TorchTrainer

__all__ = ["load", "owns", "side", "start", "trainer", "watch"]

_gpu: torch.device | None = None
"""In a worker for `cuda`, where its models go."""


def start(device: str) -> None:
    global _gpu
    if device == "cuda":
        if not torch.cuda.is_available():
            raise XcheckError(
                f"`device: cuda` was asked for, but PyTorch {torch.__version__} finds no GPU\n"
                "help: leave `device` out; `precision: tf32` is emulated on a CPU"
            )
        _gpu = torch.device("cuda", torch.cuda.current_device())
    warnings.simplefilter("ignore")


def reseed() -> None:
    if torch.initial_seed() >> 32:  # A shorter seed was chosen, by a library that the side imports.
        torch.default_generator.seed()


def owns(model: object) -> bool:
    model = getattr(model, "__self__", model)
    return isinstance(model, torch.nn.Module | torch.ScriptFunction | torch.ScriptMethod) or is_compiled(
        model
    )


def load(path: Path) -> object:
    raise XcheckError(
        f"{path} is not read: a PyTorch model file can run code when it is loaded\n"
        "help: give a function that builds the model and loads its weights, as FILE.py:NAME"
    )


def side(model: object) -> Side:
    if not callable(model):
        raise XcheckError(f"expected a PyTorch module or a function, not a {type(model).__name__}")
    return TorchSide(model, _gpu)


def trainer(side: Side, make_step: object) -> Trainer:
    if not callable(make_step):
        raise XcheckError(f"expected a function `make_step(model)` for PyTorch, not {make_step!r}")
    assert isinstance(side, TorchSide)
    return TorchTrainer(side, make_step)
