"""A YAML file as a tree of items, within the limits."""

import re
from dataclasses import replace
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from xcheck.case import limits
from xcheck.case.item import Item
from xcheck.case.place import Place
from xcheck.errors import XcheckError

_STANDARD = "tag:yaml.org,2002:"
_AS_TEXT = ("str", "timestamp", "value", "merge")
_TYPED = ("null", "bool", "int", "float")
_NO_TEXT = re.compile(r"[\0\ud800-\udfff]")


def read_document(path: str) -> Item:
    file = Place(path, _read_text(path))
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _Composer  # type: ignore[assignment]
    yaml.composer.file = file
    try:
        root = yaml.compose(file.text)
    except MarkedYAMLError as error:
        raise _syntax_error(file, error) from None
    except ReaderError as error:
        place = replace(file, start=error.position, end=error.position + 1)
        raise place.error("encoding", "a case cannot hold this character", "UTF-8 text") from None
    except (AssertionError, ValueError, OverflowError) as error:  # A bad %YAML version or \U escape.
        raise file.error("syntax", f"this is not valid YAML: {error}") from None
    item = None if root is None else _Builder(file, yaml).item(root, "a case", file, 0)
    if item is None or item.value is None:
        help = "give `inputs` and `model`, or `reference`, `port` and `inputs`"
        raise file.error("empty-case", "the file holds no case", "a mapping", help)
    return replace(item, key=replace(item.place, end=item.place.start))


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as stream:
            data = stream.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise XcheckError(f"error[unreadable-case]: cannot read {path}: {error.strerror}") from None
    if len(data) > limits.FILE_BYTES:
        raise XcheckError(
            f"error[too-large]: {path} is over the limit of {limits.FILE_BYTES:,} bytes for a case\n"
            "help: keep large inputs in a .npy file, and write repeated layers with `repeat`"
        )
    try:
        return _tidy(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        start = len(_tidy(error.object[: error.start].decode()))
        place = Place(path, _tidy(error.object.decode(errors="replace")), start)
        raise place.error("encoding", "the file is not UTF-8", "UTF-8 text", "save it as UTF-8") from None


def _tidy(text: str) -> str:
    """Blanks become spaces: pasted no-break ones, and tabs where YAML allows them but ruamel does not."""
    lines = re.split(r"\r\n?|\n", text.replace("\N{NO-BREAK SPACE}", " "))
    indents = [0 if line.lstrip(" \t")[:1] in "#" else len(line) - len(line.lstrip(" \t")) for line in lines]
    return "\n".join(line[:n] + line[n:].replace("\t", " ") for line, n in zip(lines, indents, strict=True))


def _syntax_error(file: Place, error: MarkedYAMLError) -> XcheckError:
    place = replace(file, start=error.problem_mark.index)
    if file.text.startswith("\t", place.start):
        return place.error(
            "tab", "YAML cannot be indented with tabs", "spaces", "replace each tab with spaces"
        )
    if "single document" in (error.context or ""):
        help = "give each case a file of its own, or remove this `---`"
        return place.error("several-documents", "a second document starts here", "one case in a file", help)
    help = "check the indentation and brackets, and put quotes around text that holds `: ` or `#`"
    if error.context and error.context_mark:
        help += f"; this was met {error.context} from line {error.context_mark.line + 1}"
    return place.error("syntax", f"this is not valid YAML: {error.problem}", help=help)


def _too_deep(place: Place) -> XcheckError:
    message = f"the case is nested past the limit of {limits.NESTING} levels"
    return place.error("too-large", message, help="check the brackets and the indentation")


class _Composer(Composer):
    """Stops parsing at a limit, and counts what each alias stands for without writing it out."""

    file: Place

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self.level = self.count = 0
        self.sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.parser.peek_event(), self.count
        place = Place(self.file.path, self.file.text, event.start_mark.index, event.end_mark.index)
        self.level += 1
        if self.level > limits.NESTING:
            raise _too_deep(place)
        node = super().compose_node(parent, index)
        self.level -= 1
        if isinstance(event, AliasEvent) and id(node) not in self.sizes:
            raise place.error("too-large", "this alias is inside its own anchor", help="remove it")
        self.count = before + self.sizes.setdefault(id(node), self.count - before + 1)
        if self.count > limits.VALUES:
            message = f"with its aliases written out, the case is over the limit of {limits.VALUES:,} values"
            raise place.error("too-large", message, help="keep data in a .npy file")
        return node


class _Builder:
    """Writes out aliases and merges."""

    def __init__(self, file: Place, yaml: YAML) -> None:
        self.file, self.yaml = file, yaml

    def place(self, node: Node) -> Place:
        place = Place(self.file.path, self.file.text, node.start_mark.index, node.end_mark.index)
        if isinstance(node, ScalarNode) and _NO_TEXT.search(node.value):
            raise place.error("encoding", "this escape gives no character", help="write the character itself")
        return place

    def item(self, node: Node, label: str, key: Place | None, depth: int) -> Item:
        place = self.place(node)
        if depth >= limits.NESTING:  # Aliases nest further than the text does.
            raise _too_deep(place)
        tag = str(node.tag).removeprefix(_STANDARD)
        if tag not in (*_AS_TEXT, *_TYPED, "map", "seq"):
            raise place.error("tag", f"a case cannot use the tag `{tag}`", "plain data", "remove the tag")
        if isinstance(node, ScalarNode):
            value = node.value if tag in _AS_TEXT else self.scalar(node, tag)
            return Item(value, place, key or place, label, node.value)
        if isinstance(node, MappingNode):
            return Item(self.mapping(node, depth + 1), place, key or place, label)
        entry = label if label.startswith("an entry") else f"an entry of {label}"
        return Item(
            [self.item(child, entry, None, depth + 1) for child in node.value], place, key or place, label
        )

    def scalar(self, node: ScalarNode, tag: str) -> float | bool | None:
        try:
            value: float | bool | None = self.yaml.constructor.construct_object(node, deep=True)
        except (ValueError, LookupError, MarkedYAMLError):
            raise self.place(node).error("wrong-value", f"this cannot be read as YAML's `{tag}`") from None
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise self.place(node).error("too-large", "this whole number does not fit in 64 bits")
        return value

    def mapping(self, node: MappingNode, depth: int) -> dict[str, Item]:
        own: dict[str, Item] = {}
        for key, child in node.value:
            place = self.place(key)
            if not isinstance(key, ScalarNode):
                raise place.error("wrong-value", "a key cannot be a list or a mapping", "a name")
            if key.value in own:
                help = f"keep this one or the one on line {own[key.value].key.line}"
                raise place.error("duplicate-key", f"`{key.value}` is given twice", "each key once", help)
            own[key.value] = self.item(child, f"`{key.value}`", place, depth)
        if merge := own.pop("<<", None):
            for source in merge.one_or_more("an alias of a mapping"):
                own |= {key: item for key, item in source.entries("a mapping").items() if key not in own}
        return own
