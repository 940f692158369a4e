"""Writes the pages that describe the layers and the causes, from their definitions. Run `make docs`."""

import inspect
import json
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, get_type_hints

from xcheck.case.settings import describe
from xcheck.causes.registry import causes
from xcheck.ops import LAYERS

_MARK = "<!-- Written by docs/generate.py. Edit the definitions, then run `make docs`. -->"

_LAYERS = """\
What a spec's `model` may hold. [cases.md](cases.md) describes blocks, inputs, and the keys `name` and `input`
that every layer takes. Images are channels-first if the `reference` is `torch` or `onnx`, else channels-last.
A setting whose default is not in its table gets the one in the text, which may depend on the `reference`."""

_CAUSES = """\
The ids that findings, `expect` and `xcheck explain` use. A cause is **confirmed** when each side matches one
setting of a formula to within rounding, and **likely** when it only fits what was seen. A difference that
fits none is reported as unknown."""


def layers_page() -> str:
    sections = []
    for name, layer in LAYERS.items():
        hints = get_type_hints(layer)
        settings = sorted(fields(layer), key=lambda field: field.default is not MISSING)
        rows = [f"| `{x.name}` | {describe(hints[x.name])} | {_default(x)} |" for x in settings]
        is_variant = layer.__base__ in LAYERS.values()
        table = ["| Setting | Takes | Default |", "| --- | --- | --- |", *rows]
        sections += [f"## {name}", inspect.getdoc(layer) or ""]
        sections += ["\n".join(table)] if rows and not is_variant else []
    return _page("Layers", _LAYERS, ", ".join(f"[{name}](#{name})" for name in LAYERS), *sections)


def causes_page() -> str:
    known = causes().values()
    rows = [f"| [{x.id}](#{x.id}) | {x.explanation.splitlines()[0]} |" for x in known]
    table = "\n".join(["| Cause | Meaning |", "| --- | --- |", *rows])
    return _page("Causes", _CAUSES, table, *(f"## {x.id}\n\n{x.explanation}" for x in known))


def _default(field: Field[Any]) -> str:
    if field.default is None:
        return ""
    return "required" if field.default is MISSING else f"`{json.dumps(field.default)}`".replace('"', "")


def _page(title: str, *parts: str) -> str:
    return "\n\n".join([_MARK, f"# {title}", *parts]) + "\n"


PAGES = {"layers.md": layers_page, "causes.md": causes_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
