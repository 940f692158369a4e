"""Parsing Python from any thread."""

import ast
import gc
import threading

_lock = threading.Lock()


def parse(source: str | bytes) -> ast.Module:
    """In Python 3.11 it fails if a finalizer lets another thread parse meanwhile, as any import may."""
    with _lock:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source)
        finally:
            if was_collecting:
                gc.enable()
