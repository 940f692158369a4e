"""`xcheck run` and `xcheck compare`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import click

from xcheck.commands.shared import (
    FILE,
    Command,
    Loaders,
    Reads,
    check_and_exit,
    loaders_of,
    outputs_of,
    reads_of,
    reporting,
    watch_option,
    watch_path_option,
)
from xcheck.errors import XcheckError


def _modes(context: click.Context, option: click.Parameter, given: Sequence[str]) -> Sequence[str]:
    from xcheck.precision.modes import modes_of

    try:
        return modes_of(given)
    except XcheckError as error:
        raise click.BadParameter(str(error)) from None


_OPTIONS = (
    click.option(
        "--precision",
        metavar="MODE",
        multiple=True,
        callback=_modes,
        help="Also measure what float32, tf32, bfloat16, float16, mixed-bfloat16 or mixed-float16 costs. "
        "Repeat it, or use commas, for several.",
    ),
    click.option(
        "--show-map", is_flag=True, help="Print which weight of the reference each of the port's is."
    ),
    click.option("--export", type=FILE, help="Write the reference's weights as a checkpoint for the port."),
    click.option(
        "--gates", is_flag=True, help="Also check finite differences, and that each step overfits one batch."
    ),
    reporting,
    watch_option,
    watch_path_option,
)


def _shared(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command(cls=Command)
@click.argument("cases", nargs=-1, required=True, metavar="CASE_OR_FOLDER...")
@click.option("--literal", is_flag=True, help="Translate nothing in a spec, as a line-by-line port would.")
@click.option("--show-code", is_flag=True, help="Print the code that each framework ran for a spec.")
@_shared
def run(cases: Sequence[str], **options: Any) -> None:
    """Check case files. A folder stands for every .yaml and .yml file below it."""
    loaders = loaders_of(cases)
    if options["export"] and len(loaders) > 1:
        raise click.UsageError("--export takes one case")
    _check(loaders, partial(reads_of, cases), **options)


@click.command(cls=Command)
@click.argument("reference")
@click.argument("port")
@click.option(
    "--inputs",
    metavar="SOURCE",
    multiple=True,
    help="A .npy, .npz or .safetensors file, or FILE.py:NAME. Repeat it for further arguments.",
)
@click.option(
    "--weights",
    type=click.Choice(["copy", "keep"]),
    default="keep",
    show_default=True,
    help="Copy the reference's weights into the port, or test the port's own.",
)
@_shared
def compare(
    reference: str, port: str, inputs: Sequence[str], weights: Literal["copy", "keep"], **options: Any
) -> None:
    """Compare two models. Each is FILE.py:NAME, package.module:NAME, or a model file."""
    from xcheck.case.data import Case, SideSource
    from xcheck.case.sources import inputs_source, model_source

    def load(path: str) -> Case:
        theirs, ours = (SideSource(model_source(text, Path.cwd())) for text in (reference, port))
        sources = tuple(inputs_source(text, Path.cwd()) for text in inputs)
        first, further = next(iter(sources), None), sources[1:]
        return Case(path, reference=theirs, port=ours, inputs=first, further_inputs=further, weights=weights)

    def reads() -> Iterator[Path]:
        from xcheck.outputs.reads import files_of_sources

        return files_of_sources((reference, port, *inputs), Path.cwd())

    _check([("", load)], reads, **options)


def _check(
    loaders: Loaders,
    reads: Reads,
    json_file: Path | None,
    html_file: Path | None,
    export: Path | None,
    force: bool,
    timeout: float,
    watch: bool,
    watch_paths: Sequence[Path],
    **asked: Any,
) -> NoReturn:
    from xcheck.checks import Wishes, check

    as_json, as_page, exported = outputs_of(reads, json_file, html_file, export, force=force)
    wishes = Wishes(**asked, export=exported, rounding=bool(json_file or html_file), page=bool(html_file))
    check_and_exit(loaders, partial(check, wishes=wishes), as_json, as_page, timeout, watch, watch_paths)
