"""The `Runtime` of JAX and Flax."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from xcheck.errors import XcheckError
from xcheck.tape.training import Trainer
from xcheck_jax.models import Function
from xcheck_jax.precision import on_gpu
from xcheck_jax.side import JaxSide

if _HAS_FLAX := find_spec("flax") is not None:
    from xcheck_jax import flax_models, locating
    from xcheck_jax.trainer import JaxTrainer

_CACHE_BYTES = 2**27


def preload() -> None:
    for name in ("jax", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if jax.config.jax_compilation_cache_dir is None and jax.config.jax_enable_compilation_cache:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        with suppress(OSError):  # Without a cache, runs are only slower.
            _use_cache(caches / "xcheck" / "jax")


def start(device: str) -> None:
    if device == "cuda":
        _share_gpu()
    else:
        jax.config.update("jax_platforms", "cpu")


def _share_gpu() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Read when JAX first looks for devices.
    with suppress(RuntimeError):  # A broken driver.
        if on_gpu():
            return
    raise XcheckError(
        f"`device: cuda` was asked for, but JAX {jax.__version__} finds no GPU\n"
        "help: leave `device` out; `precision: tf32` is emulated on a CPU"
    )


def _use_cache(folder: Path) -> None:
    # Compiled code is run when it is read back, and may hold the weights that a function closes over.
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # JAX's own limit lists the whole folder at every write.
    entries = list(folder.iterdir())
    if sum(entry.stat().st_size for entry in entries) > _CACHE_BYTES:
        for entry in entries:
            entry.unlink(missing_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def watch() -> AbstractContextManager[None]:
    return locating.watch() if _HAS_FLAX else nullcontext()


def owns(model: object) -> bool:
    compiled = type(model).__module__.partition(".")[0] in ("jax", "jaxlib", "flax") and callable(model)
    return compiled or (_HAS_FLAX and flax_models.owns(model))


def load(path: Path) -> object:
    raise XcheckError(
        f"{path}: a JAX checkpoint holds no model\nhelp: give `FILE.py:NAME`, which builds and loads it"
    )


def side(model: Any) -> JaxSide:
    return JaxSide(flax_models.model_of(model) if _HAS_FLAX else Function(model))


def trainer(side: JaxSide, make_step: object) -> Trainer:
    if not side.model.keys:
        raise XcheckError(
            "this JAX model has no weights to train\nhelp: give an NNX module or `(module, variables)`"
        )
    return JaxTrainer(side, make_step)
