"""NumPy's implementation of `xcheck.tape.protocol.Runtime`."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from xcheck.errors import XcheckError
from xcheck.tape.protocol import Side
from xcheck.tape.training import Trainer
from xcheck_numpy.formulas import Formulas, FormulaSide
from xcheck_numpy.functions import FunctionSide


def start(device: str) -> None:
    warnings.simplefilter("ignore")


def watch() -> AbstractContextManager[None]:
    return nullcontext()


def owns(model: object) -> bool:
    return isinstance(model, Formulas)


def load(path: Path) -> object:
    raise XcheckError(f"{path} cannot be loaded: NumPy has no model files")


def trainer(side: Side, make_step: object) -> Trainer:
    raise XcheckError("NumPy code takes no gradient, so its training cannot be compared\nhelp: remove `step`")


def side(model: object) -> Side:
    if isinstance(model, Formulas):
        return FormulaSide(model)
    if not callable(model):
        raise XcheckError(f"expected a function of NumPy arrays, not a {type(model).__name__}")
    return FunctionSide(model)
