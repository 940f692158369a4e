"""`xcheck attribute` and `xcheck ledger`."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from xcheck.commands.shared import (
    FILE,
    Command,
    check_and_exit,
    force_option,
    outputs_of,
    reads_of,
    reporting,
    timeout_option,
)
from xcheck.errors import XcheckError, reporting_memory

_case = click.argument("case")


def _seeds(default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    words = "How many free runs each figure of a training is the mean of."
    return click.option(
        "--seeds", type=click.IntRange(2, 1000), default=default, show_default=True, help=words
    )


@click.command(cls=Command)
@_case
@_seeds(5)
@click.option("--literal", is_flag=True, help="Translate nothing in a spec, as a line-by-line port would.")
@reporting
def attribute(
    case: str,
    seeds: int,
    literal: bool,
    json_file: Path | None,
    html_file: Path | None,
    force: bool,
    timeout: float,
) -> None:
    """Say what each cause costs: in the output, and in a spec's final loss and held-out accuracy."""
    from xcheck.case.load import load_case
    from xcheck.checks import Wishes
    from xcheck.gap import cases

    as_json, as_page, _ = outputs_of(partial(reads_of, [case]), json_file, html_file, force=force)
    rounding = bool(json_file or html_file)
    wishes = Wishes(literal=literal, attribute=True, rounding=rounding, page=bool(html_file))
    checker = partial(cases.attribute, wishes=wishes, seeds=seeds)
    check_and_exit([(case, load_case)], checker, as_json, as_page, timeout)


@click.command(cls=Command)
@_case
@_seeds(3)
@click.option("--json", "json_file", type=FILE, help="Also write the ledger to this file.")
@force_option
@timeout_option
def ledger(case: str, seeds: int, json_file: Path | None, force: bool, timeout: float) -> None:
    """List the defaults that a spec assumes and frameworks differ on, with the effect of switching each."""
    from rich.console import Console

    from xcheck.case.load import load_case
    from xcheck.checks import failed
    from xcheck.gap.ledger import ledger_of
    from xcheck.outputs.kinds import LEDGER
    from xcheck.outputs.writing import Output
    from xcheck.progress import showing
    from xcheck.report.jsonfile import to_json
    from xcheck.report.ledger import Ledger
    from xcheck.workers.pool import Pool

    output = Output(json_file, LEDGER, force, partial(reads_of, [case])) if json_file else None
    if output:
        output.require()
    try:
        with Pool(timeout) as pool, showing(case), reporting_memory():
            found = ledger_of(load_case(case), pool, seeds)
    except XcheckError as error:
        Console(stderr=True, soft_wrap=True).print(report := failed(case, error))
        found = Ledger(path=case, error=report.error)
    except KeyboardInterrupt:
        sys.exit(130)
    else:
        Console(soft_wrap=True).print(found)
    if output:
        output.write(to_json([found]))
    sys.exit(2 if found.error else 0)
