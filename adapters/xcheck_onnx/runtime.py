"""ONNX's implementation of `xcheck.tape.protocol.Runtime`."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import onnx
import onnxruntime
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from xcheck.errors import XcheckError
from xcheck.tape.protocol import Side
from xcheck_onnx.model import Model
from xcheck_onnx.side import OnnxSide


def start(device: str) -> None:
    if device == "cuda":
        raise XcheckError(
            "`device: cuda` was asked for, but ONNX models are run on the CPU only\n"
            "help: leave `device` out for this side, or `onnx` out of `frameworks`"
        )
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)


def watch() -> AbstractContextManager[None]:
    return nullcontext()


def owns(model: object) -> bool:
    return isinstance(model, onnx.ModelProto | Model)


def load(path: Path) -> object:
    try:
        return Model(onnx.load(path, "protobuf"))
    except (OSError, ValueError, DecodeError, XcheckError, onnx.checker.ValidationError) as error:
        raise XcheckError(f"{path} cannot be read as an ONNX model: {error}") from error


def side(model: object) -> Side:
    if isinstance(model, onnx.ModelProto):
        model = Model(model)
    if not isinstance(model, Model):
        raise XcheckError(f"expected an ONNX model, not a {type(model).__name__}")
    return OnnxSide(model)
