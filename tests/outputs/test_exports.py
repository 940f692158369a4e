"""An export is known again by its content, and is kept only if it works."""

import keras
import numpy as np
import onnx.parser
import pytest
import tensorflow as tf
import torch
from flax import linen, nnx
from safetensors.torch import load_file, save_file
from torch import nn

from xcheck import XcheckError, compare
from xcheck_onnx import side as onnx_side

X = np.random.default_rng(0).standard_normal((3, 20), np.float32)


class Dense(tf.Module):
    def __init__(self):
        self.kernel, self.bias = tf.Variable(tf.ones((20, 20))), tf.Variable(tf.zeros(20))

    def __call__(self, x):
        return x @ self.kernel + self.bias


def onnx_dense():
    text = (
        "<ir_version: 9, opset_import: ['': 18]> g (float[3, 20] x) => (float[3, 20] y) { y = Gemm(x, w, b) }"
    )
    model = onnx.parser.parse_model(text.replace("'", '"'))
    arrays = {"w": np.eye(20, dtype=np.float32), "b": X[0]}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


PORTS = {
    "torch": (lambda: nn.Linear(20, 20), [""]),
    "keras": (lambda: keras.Sequential([keras.Input((20,)), keras.layers.Dense(20)]), [".weights.h5"]),
    "module": (Dense, [".data-00000-of-00001", ".index"]),
    "nnx": (lambda: nnx.Linear(20, 20, rngs=nnx.Rngs(0)), [""]),
    "linen": (lambda: (linen.Dense(20), {"params": {"kernel": np.eye(20), "bias": X[0]}}), [""]),
    "onnx": (onnx_dense, ["", ".data"]),
}


@pytest.mark.parametrize("name", PORTS)
def test_only_an_unedited_export_is_replaced(name, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_side, "_ONE_FILE", 0)
    monkeypatch.chdir(tmp_path)
    (build, suffixes), path = PORTS[name], tmp_path / "out"
    port, seen = build(), set()

    def export(**options):
        note = compare(nn.Linear(20, 20), port, X, weights="copy", export="out", **options).notes[-1]
        assert "gives the reference's output" in note and ".xcheck" not in note
        assert sorted(file.name for file in tmp_path.iterdir()) == [path.name + x for x in suffixes]
        seen.add(b"".join(file.read_bytes() for file in sorted(tmp_path.iterdir())))

    export()
    export()
    with open(f"{path}{suffixes[-1]}", "r+b") as file:
        file.write(b"edited")
    with pytest.raises(XcheckError, match="no earlier export"):
        export()
    export(force=True)
    assert len(seen) == 3


def test_a_checkpoint_of_the_same_format_is_the_users(tmp_path):
    save_file((port := nn.Linear(20, 20)).state_dict(), path := tmp_path / "trained.safetensors")
    with pytest.raises(XcheckError, match="no earlier export"):
        compare(nn.Linear(20, 20), port, X, export=path)
    assert torch.equal(load_file(path)["bias"], port.bias)


def test_a_model_file_is_never_replaced(tmp_path):
    onnx.save(onnx_dense(), path := tmp_path / "port.onnx")
    with pytest.raises(XcheckError, match="the case reads it"):
        compare(nn.Linear(20, 20), path, X, export=path, force=True)


def normalising(persistent):
    layer = nn.BatchNorm1d(20).eval()
    for name in ("running_mean", "running_var"):
        layer.register_buffer(name, torch.rand(20) + 1, persistent)
    return nn.Sequential(nn.Linear(20, 20), layer)


def test_buffers_that_are_not_persistent_are_loaded(tmp_path):
    reference, port = normalising(True), normalising(False)
    note = compare(reference, port, X, weights="copy", export=tmp_path / "out").notes[-1]
    exec(note.partition("load them with: ")[2], {"model": port})
    torch.testing.assert_close(port(torch.tensor(X)), reference(torch.tensor(X)))


def test_an_export_that_does_not_load_is_not_kept(tmp_path):
    port = nn.Linear(20, 20)
    port.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(bias=state["bias"] * 2))
    with pytest.raises(XcheckError, match="would not set the port's bias"):
        compare(nn.Linear(20, 20), port, X, weights="copy", export=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_export_that_gives_another_output_is_not_kept(tmp_path):
    reference, folded = normalising(True), nn.Linear(20, 20)
    folded.load_state_dict(nn.utils.fuse_linear_bn_eval(*reference.eval()).state_dict())
    assert compare(reference, folded, X).verdict == "equivalent"
    with pytest.raises(XcheckError, match="from the reference's"):
        compare(reference, folded, X, export=tmp_path / "out")
    assert not list(tmp_path.iterdir())
