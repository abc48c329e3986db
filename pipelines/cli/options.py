"""The options that several commands share."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, get_args

import click

from tightrope.batch.setup import Setup
from tightrope.cli.streams import reserve_stdout
from tightrope.schemas.errors import PipelineError, did_you_mean
from tightrope.schemas.units import parse_size


def split_pair(text: str, example: str) -> tuple[str, str]:
    """Split `NAME=VALUE`, or refuse it with an example of the right form."""
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise click.BadParameter(f"{text!r} needs a name and a value, as in {example}")
    return name.strip(), value


def _memory(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for text in given:
        place, _equals, size = text.rpartition("=")
        try:
            sizes["host" if place in ("", "cpu") else place] = parse_size(size)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
    return sizes


def _precision(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    if name is None:
        return None
    from tightrope.schemas.spec import Precision

    if name not in get_args(Precision):
        raise click.BadParameter(f"unknown precision {name!r}{did_you_mean(name, get_args(Precision))}")
    return name


def _overrides(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for text in given:
        from tightrope.loading.yaml_file import parse_value

        key, value = split_pair(text, "nodes.best.k=3")
        overrides.pop(key, None)  # They apply in order, so a repeated key moves to the end.
        try:
            overrides[key] = parse_value(value)
        except PipelineError as error:
            raise click.BadParameter(f"{key}: {error}") from None
    return overrides


def _verbose(_: click.Context, __: click.Parameter, wanted: bool) -> None:
    if wanted:
        logging.getLogger("tightrope").setLevel(logging.DEBUG)


verbose_option = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_verbose, help="Log more, on standard error."
)


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of the commands that take a model. They are keys of the model's long form."""
    for option in (
        click.option("--python", metavar="PROGRAM", help="Run the engine in a worker under this interpreter."),
        click.option("--engine", metavar="NAME", help="By default, the one for the file's suffix."),
        click.option("--entry", metavar="NAME", help="Which model, in a file that packs several."),
    ):
        command = option(command)
    return command


def common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options, and pass them to the command as one `setup`."""

    @click.option(
        "--memory",
        metavar="[PLACE=]SIZE",
        multiple=True,
        callback=_memory,
        help="The most that the whole process may hold, such as 192MiB. Repeat it for a device: cuda:0=1GiB.",
    )
    @click.option("--device", metavar="NAME", help="Where models run, such as auto, cpu or cuda:0.")
    @click.option("--precision", metavar="NAME", callback=_precision, help="Such as original, int8 or fastest.")
    @click.option("--calibrate", metavar="FOLDER", help="Typical inputs, to calibrate and check int8 and fastest.")
    @click.option("--threads", metavar="N", type=click.IntRange(min=1), help="Compute threads.")
    @click.option(
        "--set",
        "overrides",
        metavar="PATH=VALUE",
        multiple=True,
        callback=_overrides,
        help="Change a value in the pipeline, such as nodes.best.k=3. May be repeated.",
    )
    @verbose_option
    @functools.wraps(command)
    def with_setup(**given: Any) -> None:
        reserve_stdout()  # A pipeline's own code may print as soon as it is imported.
        setup = Setup(**{field.name: given.pop(field.name) for field in fields(Setup)})
        command(setup=setup, **given)

    return with_setup
