"""Parsing Python from any thread."""

import ast
import threading

_lock = threading.Lock()
"""In Python 3.11, `ast.parse` can fail if two threads run it."""


def parse(source: str | bytes) -> ast.Module:
    with _lock:
        return ast.parse(source)
