"""What the commands that check cases have in common."""

import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import click

from xcheck.errors import XcheckError, reporting_memory

if TYPE_CHECKING:
    from xcheck.batch import Checker
    from xcheck.case.data import Case
    from xcheck.outputs.writing import Output
    from xcheck.report.data import Report

Loaders: TypeAlias = Sequence[tuple[str, Callable[[str], "Case"]]]

Reads: TypeAlias = Callable[[], Iterable[Path]]

FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
force_option = click.option(
    "--force", is_flag=True, help="Replace files that are no earlier output, unless the case reads them."
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=600.0,
    show_default=True,
    help="Seconds after which a silent worker counts as hung.",
)
watch_option = click.option(
    "--watch", is_flag=True, help="Check again whenever a file changes that a case uses, until Ctrl-C."
)
watch_path_option = click.option(
    "--watch-path",
    "watch_paths",
    type=click.Path(path_type=Path),
    multiple=True,
    help="As --watch, and also when this file, or a data file below this folder, changes.",
)


class Command(click.Command):
    """Drops no argument, and shows an `XcheckError` as a message."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in (each for each in given if isinstance(each, click.Option)):
            if given.count(option) > 1 and not (option.multiple or option.is_flag or ctx.resilient_parsing):
                ctx.fail(f"{option.opts[0]} takes one value, and is given {given.count(option)} times")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            with reporting_memory():
                return super().invoke(ctx)
        except XcheckError as error:
            from xcheck.report.terminal import plain

            click.echo(f"error: {plain(str(error))}", err=True)
            sys.exit(2)


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """The options of every command that writes a report."""
    as_json = click.option("--json", "json_file", type=FILE, help="Also write the report to this file.")
    as_html = click.option("--html", "html_file", type=FILE, help="Also write the report as one web page.")
    return as_json(as_html(force_option(timeout_option(command))))


class _Found(list[tuple[str, Callable[[str], "Case"]]]):
    given: Sequence[str]
    """The arguments, to look for new cases while watching."""


def loaders_of(cases: Sequence[str]) -> Loaders:
    """A folder stands for every case file below it."""
    from xcheck.case.load import load_case

    def load(path: str) -> "Case":
        if Path(path).is_dir():
            raise XcheckError("this folder holds no .yaml or .yml file")
        return load_case(path)

    found = _Found((path, load) for given in cases for path in _expanded(given))
    found.given = cases
    return found


def outputs_of(
    reads: Reads, json_file: Path | None, html_file: Path | None, export: Path | None = None, *, force: bool
) -> "list[Output | None]":
    """For the three options. Raises if one of them may not be written, or two name the same file."""
    from xcheck.outputs.kinds import EXPORT, PAGE, REPORT
    from xcheck.outputs.writing import Output

    paths = {"--json": json_file, "--html": html_file, "--export": export}
    given = [(option, os.path.realpath(path)) for option, path in paths.items() if path]
    for (first, one), (second, other) in combinations(given, 2):
        if one == other:
            raise click.UsageError(f"{first} and {second} name the same file")
    kinds = zip(paths.values(), (REPORT, PAGE, EXPORT), strict=True)
    outputs = [Output(path, kind, force, reads) if path else None for path, kind in kinds]
    for output in filter(None, outputs):
        output.require()
    return outputs


def reads_of(cases: Iterable[str]) -> Iterator[Path]:
    from xcheck.outputs.reads import files_of_case

    return (file for given in cases for case in _expanded(given) for file in files_of_case(case))


def check_and_exit(
    loaders: Loaders,
    checker: "Checker",
    as_json: "Output | None",
    as_page: "Output | None",
    timeout: float,
    watch: bool = False,
    watch_paths: Sequence[Path] = (),
) -> NoReturn:
    from xcheck.batch import check_all
    from xcheck.progress import showing
    from xcheck.report.data import exit_status
    from xcheck.report.jsonfile import to_json

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # Not under nohup.
            signal.signal(number, signal.default_int_handler)

    def write(reports: list["Report"]) -> None:
        if as_json:
            as_json.write(to_json(reports))
        if as_page:
            from xcheck.report.html.page import to_page

            with showing(f"writing {as_page.path}"):
                as_page.write(to_page(reports, shlex.join(["xcheck", *sys.argv[1:]])))

    def current() -> Loaders:
        return loaders_of(loaders.given) if isinstance(loaders, _Found) else loaders

    if watch or watch_paths:
        from xcheck.watching import loop

        outputs = [x.path for x in (as_json, as_page) if x]
        sys.exit(loop.watch(current, checker, timeout, write, outputs, watch_paths))
    reports, is_interrupted = check_all(loaders, checker, timeout)
    write(reports)
    sys.exit(130 if is_interrupted else exit_status(reports))


def _expanded(given: str) -> list[str]:
    if not (folder := Path(given)).is_dir():
        return [given]
    files = (path for path in sorted(folder.rglob("*")) if path.suffix in (".yaml", ".yml"))
    visible = [str(p) for p in files if not any(part.startswith(".") for part in p.relative_to(folder).parts)]
    return visible or [given]
