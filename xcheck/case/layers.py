"""A spec's `model` as it is written: layers and blocks, each validated once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xcheck.case import limits
from xcheck.case.hints import did_you_mean, one_of
from xcheck.case.item import Item
from xcheck.case.settings import read_settings, setting_names
from xcheck.ops import LAYERS
from xcheck.ops.base import Settings

_BLOCKS = {"residual": ("layers", "shortcut"), "repeat": ("times", "layers")}
_ADVICE = {
    **dict.fromkeys(
        ("in_features", "in_channels", "input_size", "input_shape", "num_features", "normalized_shape"),
        "leave it out: it follows from the layer's input",
    ),
    "activation": "write the activation as the next layer",
}


@dataclass(frozen=True)
class Part:
    kind: str
    item: Item
    """Its settings, whose key is the part's kind."""
    fields: Mapping[str, Item]

    @property
    def name(self) -> Item | None:
        return self.fields.get("name")

    @property
    def inputs(self) -> list[Item]:
        return self.fields["input"].one_or_more("a name or a list of names") if "input" in self.fields else []


@dataclass(frozen=True)
class Single(Part):
    settings: Settings
    stated: Mapping[str, Any]


@dataclass(frozen=True)
class Residual(Part):
    layers: list[Part]
    shortcut: list[Part]
    add: Single


@dataclass(frozen=True)
class Repeat(Part):
    times: int
    layers: list[Part]


def read_parts(item: Item) -> list[Part]:
    if isinstance(item.value, dict):
        raise item.wrong("a list of layers", "start each layer with `- `")
    parts, total = [], 0
    for entry in item.items("a list of layers"):
        parts.append(part := _part(entry))
        total += _count(part)
        if total > limits.LAYERS:
            message = f"this makes {total:,} layers, over the limit of {limits.LAYERS:,}"
            raise part.item.key.error("too-large", message, help="fewer blocks show the same differences")
    return parts


def _count(part: Part) -> int:
    if isinstance(part, Repeat):
        return part.times * sum(map(_count, part.layers))
    return 1 + (sum(map(_count, part.layers + part.shortcut)) if isinstance(part, Residual) else 0)


def _part(entry: Item) -> Part:
    kind, item = _kind_and_settings(entry)
    if kind in _BLOCKS:
        return _block(kind, item)
    names = setting_names(LAYERS[kind])
    if item.value is not None and not isinstance(item.value, dict):
        example = f"{{{names[0]}: {item.written or '...'}}}" if names else "{}"
        raise item.wrong("a mapping of settings", f"write `{kind}: {example}`")
    fields = item.fields([*names, "name", "input"], noun="parameter", advice=_ADVICE)
    given = {name: field for name, field in fields.items() if name in names}
    settings = read_settings(LAYERS[kind], item, given)
    return Single(kind, item, fields, settings, {name: getattr(settings, name) for name in given})


def _kind_and_settings(entry: Item) -> tuple[str, Item]:
    if isinstance(entry.value, str):
        entries = {entry.value: Item(None, entry.place, entry.place, f"`{entry.value}`")}
    elif isinstance(entry.value, dict) and entry.value:
        entries = entry.value
    else:
        raise entry.wrong("a layer, such as `relu` or `dense: {features: 8}`")
    kinds = [*LAYERS, *_BLOCKS]
    (kind, item), *others = entries.items()
    if kind not in kinds:
        help = did_you_mean(kind, kinds) or "write the kind first, as in `dense: {features: 8, name: out}`"
        raise item.key.error("unknown-layer", f"there is no layer `{kind}`", one_of(kinds, len(kinds)), help)
    for key, other in others:
        help = f"start `{key}` with `- `" if key in kinds else f"put `{key}` among the settings of `{kind}`"
        message = f"`{key}` stands beside `{kind}`, not inside it or after it"
        raise other.key.error("misplaced-key", message, "one layer in each entry", help)
    return kind, item


def _block(kind: str, item: Item) -> Part:
    if kind == "residual" and isinstance(item.value, list):
        fields = {"layers": item}
    else:
        fields = item.fields([*_BLOCKS[kind], "name", "input"], noun="parameter")
        item.required("layers", "[relu]")
    if len(Part(kind, item, fields).inputs) > 1:
        raise fields["input"].wrong("one name", "a layer inside the block can name more inputs")
    if kind == "repeat":
        return Repeat(
            kind, item, fields, item.required("times", "4").integer(1), read_parts(fields["layers"])
        )
    layers = read_parts(fields["layers"])
    shortcut = read_parts(fields["shortcut"]) if "shortcut" in fields else []
    return Residual(kind, item, fields, layers, shortcut, Single("add", item, {}, LAYERS["add"](), {}))
