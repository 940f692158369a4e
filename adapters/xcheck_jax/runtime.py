"""The `Runtime` of JAX and Flax."""

import logging
import os
from pathlib import Path

import jax

from xcheck.errors import XcheckError
from xcheck_jax.models import model_of, owns
from xcheck_jax.places import watch
from xcheck_jax.side import JaxSide

__all__ = ["load", "owns", "side", "start", "watch"]


def start() -> None:
    for name in ("jax", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if jax.config.jax_compilation_cache_dir is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        jax.config.update("jax_compilation_cache_dir", str(caches / "xcheck" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def load(path: Path) -> object:
    raise XcheckError(
        f"{path}: a JAX checkpoint holds no model\nhelp: give `FILE.py:NAME`, which builds and loads it"
    )


def side(model: object) -> JaxSide:
    return JaxSide(model_of(model))
