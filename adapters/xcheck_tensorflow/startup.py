"""Importing TensorFlow quietly and quickly, in a worker."""

import builtins
import logging
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

from xcheck.errors import XcheckError
from xcheck_tensorflow.keras_internals import require_versions

# Modules that import a large package for a feature that is rarely used. Each only calls what it imports
# or reads attributes of it, so a stand-in serves. No other module ever sees one.
_DEFERRED = {
    "tensorflow.lite.python.util": "jax",
    "tensorflow.python.keras.engine.training_v1": "scipy",
    "tensorflow.python.keras.engine.training_arrays_v1": "scipy",
    "tensorflow.python.keras.callbacks": "requests",
    "tensorflow.python.distribute.failure_handling.failure_handling_util": "requests",
    "keras.src.callbacks.orbax_checkpoint": "jax",
    "keras.src.callbacks.remote_monitor": "requests",
    "keras.src.utils.audio_dataset_utils": "scipy",
    "keras.src.saving.file_editor": "IPython",
    "keras.src.visualization.plot_bounding_box_gallery": "matplotlib",
    "keras.src.visualization.plot_image_gallery": "matplotlib",
}


class _Deferred:
    """A module, or an attribute of one, that is imported when something in it is first called."""

    def __init__(self, find: Callable[[], Any]) -> None:
        self._find = cache(find)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # TensorFlow scans its modules' globals for private marks.
            raise AttributeError(name)
        return _Deferred(lambda: getattr(self._find(), name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._find()(*args, **kwargs)


def preload() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    real = builtins.__import__

    def deferring(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package = _DEFERRED.get(globals.get("__name__")) if globals else None
        if package and package == name.partition(".")[0] and find_spec(package):
            return _Deferred(lambda: real(name, globals, locals, fromlist, level))
        return real(name, globals, locals, fromlist, level)

    builtins.__import__ = deferring
    try:
        import tensorflow as tf
    finally:
        builtins.__import__ = real
    require_versions()
    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)


def start(device: str) -> None:
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")[:1] if device == "cuda" else []
    if device == "cuda" and not gpus:
        raise XcheckError(
            "`device: cuda` was asked for, but TensorFlow finds no GPU\n"
            "help: install `tensorflow[and-cuda]` on a machine with one, or use `device: cpu`"
        )
    tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus:  # The other side shares the card.
        tf.config.experimental.set_memory_growth(gpu, True)
