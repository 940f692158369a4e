"""`xcheck record` and `xcheck verify`."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from xcheck.commands.shared import (
    Command,
    check_and_exit,
    force_option,
    loaders_of,
    outputs_of,
    reads_of,
    reporting,
    timeout_option,
)
from xcheck.errors import XcheckError

_cases = click.argument("cases", nargs=-1, required=True, metavar="CASE_OR_FOLDER...")
_baselines = click.option(
    "--baselines",
    type=click.Path(file_okay=False, path_type=Path),
    default="baselines",
    show_default=True,
    help="The folder of the baselines.",
)


@click.command(cls=Command)
@_cases
@_baselines
@click.option("--update", is_flag=True, help="Replace baselines that exist.")
@force_option
@timeout_option
def record(cases: Sequence[str], baselines: Path, update: bool, force: bool, timeout: float) -> None:
    """Store what each case computes today, to verify it after an upgrade."""
    from xcheck.baselines.jobs import record
    from xcheck.checks import failed
    from xcheck.report.terminal import plain
    from xcheck.workers.pool import Pool

    status = 0
    try:
        with Pool(timeout) as pool:
            for path, load in loaders_of(cases):
                try:
                    report = record(load(path), pool, baselines, update=update, force=force)
                except XcheckError as error:
                    report = failed(path, error)
                click.echo(
                    report if report.error else plain("\nnote: ".join(report.notes)), err=bool(report.error)
                )
                status = max(status, report.exit_status)
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)


@click.command(cls=Command)
@_cases
@_baselines
@reporting
def verify(
    cases: Sequence[str],
    baselines: Path,
    json_file: Path | None,
    html_file: Path | None,
    force: bool,
    timeout: float,
) -> None:
    """Compare each case with its baseline, and report what has changed."""
    from xcheck.baselines.jobs import verify

    def reads() -> list[Path]:
        from xcheck.baselines.files import files_below

        return [*reads_of(cases), *files_below(baselines)]

    as_json, as_page, _ = outputs_of(reads, json_file, html_file, force=force)
    checker = partial(verify, baselines=baselines, rounding=bool(json_file or html_file))
    check_and_exit(loaders_of(cases), checker, as_json, as_page, timeout)


COMMANDS: tuple[click.Command, ...] = (record, verify)
