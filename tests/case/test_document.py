import pytest

from xcheck.case import limits
from xcheck.case.load import load_case
from xcheck.errors import XcheckError

CLEAN = "inputs:\n  x: {shape: [2, 4]}\nmodel:\n  - layer_norm: {eps: 1e-5, name: 正規化}\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\t# note\n").replace(": ", ":\t") + "\t\n",
        CLEAN.replace("1e-5", "0.00001").rstrip(),
        CLEAN.replace("eps: 1e-5", "<<: {eps: 1E-05, name: overridden}"),
        CLEAN + "...\n",
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    ],
)
def test_a_file_as_people_save_it(load, text):
    (layer,) = load(text.encode()).spec.plan.layers
    assert (layer.name, layer.stated, layer.line) == ("正規化", {"eps": 1e-5}, "case.yaml:4")


def test_an_alias_is_written_out(load):
    plan = load("inputs: {x: {shape: [2, 4]}}\nmodel: [&wide {dense: {features: 8}}, *wide]").spec.plan
    assert [(layer.name, layer.stated) for layer in plan.layers] == [
        ("dense", {"features": 8}),
        ("dense_1", {"features": 8}),
    ]


def test_the_form_of_an_error(refusal):
    assert refusal(CLEAN.replace("eps: 1e-5, name: 正規化", "name: 正規化, name: b")).splitlines() == [
        "error[duplicate-key]: `name` is given twice",
        " --> case.yaml:4:29",
        "  |",
        "4 |   - layer_norm: {name: 正規化, name: b}",
        "  |                                ^^^^ expected each key once",
        "help: keep this one or the one on line 4",
    ]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", ["holds no case", "case.yaml:1:1"]),
        ("# only a comment\n---\n", ["holds no case"]),
        ("- relu\n", ["a case cannot be this list"]),
        (CLEAN + "---\n" + CLEAN, ["second document", "case.yaml:5:1"]),
        (CLEAN.replace("  x", "\tx"), ["tabs", "case.yaml:2:1"]),
        (CLEAN.replace("4]", "4"), ["not valid YAML", "case.yaml:2:19"]),
        (b"\xef\xbb\xbfa: 1\r\nb: caf\xe9\r\n", ["not UTF-8", "case.yaml:2:7"]),
        (CLEAN.encode("utf-16"), ["not UTF-8"]),
        ("a: \x1b[2J", ["case.yaml:1:4", "a: \\x1b[2J"]),
        ('"\\e[2J": 1', ["no key `\\x1b[2J`"]),
        ("a: !!python/object/apply:print [1]", ["cannot use the tag"]),
        ("a: *nowhere", ["undefined alias"]),
        ("a: !!int x", ["cannot be read"]),
        ("[a]: 1", ["a key cannot be"]),
        ("a: " + "9" * 30, ["64 bits"]),
        ("a: &a [*a]", ["inside its own anchor"]),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70)), ["64 levels"]),
        ("a: " + "[" * 70 + "]" * 70, ["64 levels"]),
        ("- " * 5000, ["64 levels"]),
        (BOMB, ["200,000 values"]),
        ("#" * (limits.FILE_BYTES + 1), ["1,048,576 bytes"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_files(refusal, text, parts):
    message = refusal(text)
    assert [part for part in parts if part not in message] == [], message
    assert "\x1b" not in message
    assert len(message) < 700


@pytest.mark.parametrize(("name", "cause"), [("absent.yaml", "No such file"), ("", "directory")])
def test_an_unreadable_case(tmp_path, name, cause):
    with pytest.raises(XcheckError, match=cause):
        load_case(str(tmp_path / name))
