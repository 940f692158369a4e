"""PyTorch's global settings for the precision of float32 products."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter

import torch

Flags = Mapping[str, str | bool]

_MATMUL = "torch.set_float32_matmul_precision"
_CUDNN = "torch.backends.cudnn.allow_tf32"
_PARENTS = "torch.backends.fp32_precision", "torch.backends.cudnn.fp32_precision"
_BY_OP = [
    f"torch.backends.{op}.fp32_precision"
    for op in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
]
_REDUCED = [f"torch.backends.cuda.matmul.allow_{n}16_reduced_precision_reduction" for n in ("fp", "bf")]
# The first two also write those by op, and PyTorch raises where the two sorts disagree.
_NAMES = (_MATMUL, _CUDNN, *_BY_OP, *_REDUCED)


def _get(name: str) -> str | bool | None:
    """None if this version lacks the flag, or the newer flags contradict it."""
    with suppress(AttributeError, RuntimeError):
        return torch.get_float32_matmul_precision() if name == _MATMUL else attrgetter(name[6:])(torch)  # type: ignore[no-any-return]
    return None


def read() -> Flags:
    return {name: value for name in _NAMES if (value := _get(name)) is not None}


def write(flags: Flags) -> None:
    for name, value in flags.items():
        if _get(name) == value:
            continue
        if name == _MATMUL:
            torch.set_float32_matmul_precision(str(value))
        else:
            owner, _, attribute = name[6:].rpartition(".")
            setattr(attrgetter(owner)(torch), attribute, value)


@contextmanager
def allowing(tf32: bool | None) -> Iterator[None]:
    """Turn TF32 on a GPU on or off, or with None leave it."""
    # A flag that was never set follows its parent, and must do so again afterwards.
    parents = {}
    for name in (name for name in _PARENTS if _get(name) is not None):
        parents[name] = str(_get(name))
        write({name: "none"})
    own, cleared = read(), dict.fromkeys(parents, "none")
    try:
        write(parents if tf32 is None else _wanted(tf32, own))
        yield
    finally:
        for flags in (cleared, own, parents):
            write(flags)


def _wanted(tf32: bool, own: Flags) -> Flags:
    """PyTorch cannot unset cuDNN's flags, so they are set only for a GPU, and through their parent."""
    value, has_gpu = "tf32" if tf32 else "ieee", torch.cuda.is_available()
    by_op = {n: "ieee" if "mkldnn" in n else value for n in _BY_OP if n in own}
    cudnn: Flags = {_PARENTS[1]: value} if by_op else {_CUDNN: tf32}
    wanted = {_MATMUL: "high" if tf32 else "highest", **cudnn, **by_op}
    return {name: flag for name, flag in wanted.items() if has_gpu or "cudnn" not in name}


def in_force(device: torch.device) -> dict[str, str]:
    return {
        name: str(value)
        for name, value in read().items()
        if name == _MATMUL or ("mkldnn" in name) == (device.type == "cpu")
    }
