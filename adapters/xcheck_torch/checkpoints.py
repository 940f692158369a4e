"""Writing a model's weights as a safetensors file."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from xcheck.errors import XcheckError
from xcheck.tape.data import Array
from xcheck.tape.protocol import EXPORT_MARK, Exported
from xcheck_torch.state import State

_SAME_TABLE = 1e-6
"""The relative difference up to which a buffer that the model computes itself is left to it."""


def export(state: State, weights: Mapping[str, Array], path: Path) -> Exported:
    from safetensors.torch import save_file

    root, own = state.root, state.weights()
    changed = {
        id(tensor)
        for name, tensor in state.tensors().items()
        if name in weights and not np.allclose(own[name].value, weights[name], _SAME_TABLE, 0)
    }
    with state.lent(weights, lambda dtype: dtype):
        saved = root.state_dict()
        if others := [name for name, value in saved.items() if not isinstance(value, Tensor)]:
            raise XcheckError(f"a safetensors file cannot hold {others[0]!r}, which is not a tensor")
        # `state_dict` leaves out buffers with `persistent=False`, and `load_state_dict` refuses them.
        extra = {name: x for name, x in root.named_buffers() if name not in saved and id(x) in changed}
        # Copies, because the format refuses tied tensors and a strict load needs every name.
        tensors = {name: x.to("cpu", copy=True).contiguous() for name, x in (saved | extra).items()}
        save_file(tensors, path, {"format": "pt", "xcheck": EXPORT_MARK})
    code = _loading(path, list(extra))
    with state.lent({}, lambda dtype: dtype):
        exec(code, {"model": root})
        return Exported(code, {name: weight.value for name, weight in state.weights().items()})


def _loading(path: Path, buffers: list[str]) -> str:
    imports, read = "from safetensors.torch import load_file\n\n", f"load_file({str(path)!r})"
    if not buffers:
        return f"{imports}model.load_state_dict({read})"
    return (
        f"{imports}state = {read}\n"
        f"for name in {buffers!r}:  # These buffers are not persistent.\n"
        "    model.get_buffer(name).copy_(state.pop(name))\n"
        "model.load_state_dict(state)"
    )
