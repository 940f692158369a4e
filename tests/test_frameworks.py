import subprocess
import sys
from dataclasses import replace

import pytest

from xcheck import XcheckError, frameworks


def test_a_missing_framework_names_the_install_command(monkeypatch):
    absent = replace(frameworks.adapters()["jax"], requires=("jax", "not_installed"))
    monkeypatch.setitem(frameworks.adapters(), "jax", absent)
    with pytest.raises(XcheckError, match=r"pip install not_installed.*'\.\[jax\]'"):
        frameworks.runtime("jax")


def test_the_core_and_the_writers_import_no_framework():
    code = """
import importlib, pkgutil, sys, xcheck
from xcheck.frameworks import adapters
names = [m.name for m in pkgutil.walk_packages(xcheck.__path__, "xcheck.")]
for name in names + [adapter.writer for adapter in adapters().values()]:
    importlib.import_module(name)
print(*sorted({"torch", "jax", "flax", "tensorflow", "keras", "onnx", "onnxruntime"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b"\n"
