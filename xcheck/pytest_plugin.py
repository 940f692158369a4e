"""Case files as tests, and a fixture for baselines. Every pytest run loads this, so it imports little."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from xcheck.report.data import Report
    from xcheck.workers.pool import Pool

_POOL: "pytest.StashKey[Pool]" = pytest.StashKey()
_KEYS = "reference|port|model|inputs|frameworks|literal|train|expect"
_IN_BLOCK = re.compile(rf"""^["']?({_KEYS})["']?\s*:""", re.MULTILINE)
_IN_BRACES = re.compile(rf"""[{{,]\s*["']?({_KEYS})["']?\s*:""")
_BRACED = re.compile(r"(\s|#.*\n|---)*\{")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("xcheck_cases", "Folders whose xcheck case files are collected as tests.", "paths")
    parser.addini("xcheck_baselines", "The folder of xcheck's baselines.", default="baselines")
    group = parser.getgroup("xcheck")
    group.addoption("--xcheck", action="store_true", help="Collect xcheck case files in every folder.")
    group.addoption("--xcheck-verify", action="store_true", help="Verify the cases against their baselines.")
    group.addoption("--xcheck-update", action="store_true", help="Record the baselines that tests use anew.")


def pytest_unconfigure(config: pytest.Config) -> None:
    if _POOL in config.stash:
        config.stash[_POOL].__exit__()


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> "CaseFile | None":
    config = parent.config
    if file_path.suffix not in (".yaml", ".yml") or file_path.name.startswith("."):
        return None
    is_asked = config.getoption("xcheck") or any(
        file_path.resolve().is_relative_to(folder.resolve()) for folder in config.getini("xcheck_cases")
    )
    return CaseFile.from_parent(parent, path=file_path) if is_asked and _is_case(file_path) else None


def _is_case(file: Path) -> bool:
    """By two of its keys, so that a case which is no valid YAML still fails, and is not left out."""
    text = file.read_text("utf-8-sig", errors="replace")
    keys = set((_IN_BRACES if _BRACED.match(text) else _IN_BLOCK).findall(text))
    return len(keys) > 1 and not keys.isdisjoint(("inputs", "reference"))


class CaseFile(pytest.File):
    def collect(self) -> list["CaseItem"]:
        return [
            CaseItem.from_parent(self, name="verify" if self.config.getoption("xcheck_verify") else "run")
        ]


class CaseItem(pytest.Item):
    def runtest(self) -> None:
        from xcheck.errors import XcheckError

        try:
            report = self._report()
        except XcheckError as error:
            raise _failure(str(error)) from None
        if report.exit_status:
            stale = "the case's `expect` no longer holds\n" if report.expected is False else ""
            raise _failure(f"{stale}{report}")

    def _report(self) -> "Report":
        from xcheck.baselines.jobs import record, verify
        from xcheck.case.load import load_case
        from xcheck.checks import Wishes, check
        from xcheck.report.paths import shortened
        from xcheck.workers.pool import Pool

        config, case = self.config, load_case(shortened(str(self.path)))
        pool = config.stash.setdefault(_POOL, Pool())
        # A reference alone has nothing but its baseline to be compared with.
        if self.name == "run" and (case.spec or case.port):
            return check(case, pool, Wishes(rounding=False))
        if config.getoption("xcheck_update"):
            return record(case, pool, _baselines(config), update=True)
        return verify(case, pool, _baselines(config))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"xcheck {self.name} {self.path.name}"


@pytest.fixture
def xcheck_baseline(request: pytest.FixtureRequest) -> Callable[..., "Report"]:
    """`xcheck_baseline(model, *inputs)` fails unless the model computes what `--xcheck-update` recorded.

    It also takes `kwargs`, and `step`, `targets` and `steps` for training. `name` tells the checks of one
    test apart, which are otherwise numbered.
    """
    from hashlib import sha256

    from xcheck.baselines.objects import check_object
    from xcheck.case.data import Source
    from xcheck.errors import XcheckError

    source = Source(request.config.rootpath, request.path, name=request.node.name)
    config, used = request.config, list[str]()
    module, _, test = request.node.nodeid.partition("::")
    folder = _baselines(config) / Path(module or request.path.name).with_suffix("")

    def check(model: object, *inputs: Any, name: str = "", **options: Any) -> "Report":
        __tracebackhide__ = True
        used.append(name)
        whole = "-".join(filter(None, [test, name, str(n) if (n := used.count(name)) > 1 else ""]))
        # A parameter may hold any text, and some file systems ignore case.
        stem = re.sub(r"[^a-z0-9_]+", "-", whole.lower())[:100].strip("-")
        stem += "" if stem == whole else f"-{sha256(whole.encode(errors='replace')).hexdigest()[:8]}"
        try:
            update = config.getoption("xcheck_update")
            report = check_object(
                folder / f"{stem}.json",
                config.rootpath,
                model,
                *inputs,
                update=update,
                source=source,
                **options,
            )
        except XcheckError as error:
            raise _failure(str(error)) from None
        if report.verdict != "equivalent":
            raise _failure(str(report))
        return report

    return check


def _baselines(config: pytest.Config) -> Path:
    return config.rootpath / str(config.getini("xcheck_baselines"))


def _failure(words: str) -> BaseException:
    from xcheck.report.terminal import plain

    return pytest.fail.Exception(plain(words), pytrace=False)
