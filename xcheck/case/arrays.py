"""Reading files of arrays. Headers are checked before any data is read, and nothing is unpickled."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from xcheck.case import limits
from xcheck.errors import XcheckError
from xcheck.tape.data import Array

SUFFIXES = (".npy", ".npz", ".safetensors")


def read_arrays(path: Path | str) -> dict[str, Array]:
    """The arrays by name, in their own dtypes; bfloat16 is widened to float32, exactly.

    The array of a .npy file is named `arr_0`, as `np.savez` names its first unnamed one.
    """
    path = Path(path)
    read = dict(zip(SUFFIXES, (_npy, _npz, _safetensors), strict=True)).get(path.suffix.lower())
    if read is None:
        raise XcheckError(f"{path} is not a file of arrays\nhelp: give one of: {', '.join(SUFFIXES)}")
    try:
        arrays = read(path)
    except Exception as error:  # The three parsers raise a dozen types for a damaged file.
        raise XcheckError(f"cannot read {path} as {path.suffix}: {error}") from None
    if not arrays:
        raise XcheckError(f"{path} holds no arrays")
    return {name: np.asarray(x, x.dtype.newbyteorder("="), order="C") for name, x in arrays.items()}


def _npy(path: Path) -> dict[str, Array]:
    with path.open("rb") as stream:
        _check_sizes({"arr_0": _header(stream, "arr_0")})
        stream.seek(0)
        return {"arr_0": npy.read_array(stream, allow_pickle=False)}


def _npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        _check_sizes({name: _header(archive.open(member), name) for name, member in members.items()})
        return {
            name: npy.read_array(archive.open(member), allow_pickle=False) for name, member in members.items()
        }


def _header(stream: IO[bytes], name: str) -> Sequence[int]:
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(stream)
    if dtype.kind not in "biuf":
        held = "Python objects, which are never unpickled" if dtype.hasobject else f"values of type {dtype}"
        raise ValueError(
            f"`{name}` holds {held}\nhelp: save arrays of real numbers, as in `np.savez(path, x=x)`"
        )
    return shape


def _safetensors(path: Path) -> dict[str, Array]:
    import safetensors

    with safetensors.safe_open(path, framework="np") as file:
        slices = {name: file.get_slice(name) for name in sorted(file.keys())}
        _check_sizes({name: part.get_shape() for name, part in slices.items()})
        widened: dict[str, Array] = {}
        if any(part.get_dtype() == "BF16" for part in slices.values()):  # NumPy has no bfloat16.
            for name, raw in safetensors.deserialize(path.read_bytes()):
                if raw["dtype"] == "BF16":
                    bits = np.frombuffer(raw["data"], "<u2").astype(np.uint32) << 16
                    widened[name] = bits.view(np.float32).reshape(raw["shape"])
        return {name: widened[name] if name in widened else file.get_tensor(name) for name in slices}


def _check_sizes(shapes: Mapping[str, Sequence[int]]) -> None:
    sizes = {name: abs(math.prod(shape)) for name, shape in shapes.items()}
    for name, size in sizes.items():
        if size > limits.TENSOR_ELEMENTS:
            raise ValueError(f"`{name}` has {size:,} elements, over the limit of {limits.TENSOR_ELEMENTS:,}")
    if (total := sum(sizes.values())) > limits.TOTAL_ELEMENTS:
        raise ValueError(f"it has {total:,} elements, over the limit of {limits.TOTAL_ELEMENTS:,}")
