"""Setting up a worker."""

import logging
import subprocess
import sys

import jax
import pytest

from xcheck.errors import XcheckError
from xcheck_jax import runtime


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for logger in map(logging.getLogger, ("jax", "absl")):
        monkeypatch.setattr(logger, "level", logger.level)
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs", "jax_platforms")
    before = {name: getattr(jax.config, name) for name in names}
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "xcheck" / "jax"
    for name, value in before.items():
        jax.config.update(name, value)


def test_the_cache_is_private(cache):
    runtime.preload()
    assert jax.config.jax_compilation_cache_dir == str(cache)
    assert cache.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("size", "kept"), [(2**10, True), (2**28, False)])
def test_only_a_full_cache_is_emptied(cache, size, kept):
    cache.mkdir(parents=True)
    with (cache / "entry").open("wb") as entry:
        entry.truncate(size)
    runtime.preload()
    assert (cache / "entry").exists() == kept


def test_the_users_own_cache_is_kept(cache, tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "mine"))
    runtime.preload()
    assert jax.config.jax_compilation_cache_dir == str(tmp_path / "mine")
    assert not cache.exists()


def test_an_unusable_cache_folder_is_done_without(cache):
    cache.parent.touch()
    runtime.preload()
    assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error(cache, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    with pytest.raises(XcheckError, match="finds no GPU"):
        runtime.start("cuda")


def test_functions_need_no_flax():
    code = """
import sys
sys.modules["flax"] = sys.modules["optax"] = None
import jax, numpy as np
from xcheck.tape.protocol import Inputs
from xcheck_jax import runtime
with runtime.watch():
    side = runtime.side(function := jax.jit(lambda x: -x))
assert runtime.owns(function) and side.about().version == jax.__version__
print([node.op for node in side.record(Inputs((np.ones(2),)), {}).nodes])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['neg']\n"


def test_a_checkpoint_is_no_model(tmp_path):
    with pytest.raises(XcheckError, match="holds no model"):
        runtime.load(tmp_path / "model.msgpack")
