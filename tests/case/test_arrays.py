import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from xcheck.case.arrays import read_arrays
from xcheck.errors import XcheckError

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_npy_in_any_order_of_bytes_and_axes(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(X.astype(">f4")))
    ((name, x),) = read_arrays(tmp_path / "x.npy").items()
    assert (name, x.dtype, x.flags.c_contiguous, x.tolist()) == ("arr_0", np.float32, True, X.tolist())


def test_npz_keeps_its_order(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", z=X, a=np.int32(3))
    assert [(k, v.tolist()) for k, v in read_arrays(tmp_path / "x.npz").items()] == [
        ("z", X.tolist()),
        ("a", 3),
    ]


def test_safetensors_with_bfloat16(tmp_path):
    save_file({"x": X, "half": (-X / 4).astype(ml_dtypes.bfloat16)}, tmp_path / "x.safetensors")
    arrays = read_arrays(tmp_path / "x.safetensors")
    np.testing.assert_array_equal(arrays["x"], X, strict=True)
    np.testing.assert_array_equal(arrays["half"], -X / 4, strict=True)


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_objects_are_never_unpickled(tmp_path, name, save):
    save(tmp_path / name, np.array({"x": X}))
    with pytest.raises(XcheckError, match="never unpickled"):
        read_arrays(tmp_path / name)


def test_a_huge_array_is_refused_by_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        )
    with pytest.raises(XcheckError, match="over the limit of 268,435,456"):
        read_arrays(tmp_path / "x.npz")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.csv"])
@pytest.mark.parametrize("content", [b"", b"1,2,3\n4,5,6\n"])
def test_a_file_of_something_else(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(XcheckError, match=name):
        read_arrays(tmp_path / name)
