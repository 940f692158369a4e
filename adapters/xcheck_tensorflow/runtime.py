"""The TensorFlow runtime. TensorFlow is imported on first use, so that `preload` can act before it."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path
from types import MethodType

from xcheck.tape.protocol import Side
from xcheck.tape.training import Trainer
from xcheck_tensorflow.keras_internals import is_layer, noting
from xcheck_tensorflow.startup import start

__all__ = ["load", "owns", "side", "start", "trainer", "watch"]


def watch() -> AbstractContextManager[None]:
    return noting()


def owns(model: object) -> bool:
    model = model.__self__ if isinstance(model, MethodType) else model
    tf = sys.modules.get("tensorflow")
    return is_layer(model) or (tf is not None and isinstance(model, tf.__internal__.tracking.Trackable))


def load(path: Path) -> object:
    from xcheck_tensorflow import files

    return files.load(path)


def side(model: object) -> Side:
    from xcheck_tensorflow.side import TensorFlowSide

    return TensorFlowSide(model)


def trainer(side: Side, make_step: object) -> Trainer:
    from xcheck_tensorflow.side import TensorFlowSide
    from xcheck_tensorflow.trainer import TensorFlowTrainer

    assert isinstance(side, TensorFlowSide)
    return TensorFlowTrainer(side, make_step)
