"""Paths as a report shows them."""

import os
from pathlib import Path


def shortened(text: str) -> str:
    """Paths below the working directory are shown relative to it."""
    return text if (here := Path.cwd()) == here.parent else text.replace(f"{here}{os.sep}", "")
