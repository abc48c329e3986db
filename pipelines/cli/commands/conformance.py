"""`tightrope conformance`."""

from pathlib import Path
from typing import Any

import click

from tightrope.cli.options import model_options, split_pair, verbose_option
from tightrope.cli.streams import reserve_stdout
from tightrope.cli.terminal import print_lines


@click.command()
@click.argument("path", metavar="MODEL")
@model_options
@click.option("--device", metavar="NAME", help="Such as ascend:0 or bpu:0.")
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="Another key of the model, such as 'shapes={x: [1, 3, 224, 224]}'. May be repeated.",
)
@click.option(
    "--reference",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An ONNX model with the same inputs, whose answers it must agree with.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    default=0.01,
    show_default=True,
    help="The gap allowed from the reference, as a share of an output's largest value.",
)
@verbose_option
def command(settings: tuple[str, ...], reference: Path | None, tolerance: float, **given: Any) -> None:
    """Check an engine and a device, on a model of yours.

    The exit status is 1 if a check fails.
    """
    from tightrope.diagnostics.conformance import conform
    from tightrope.loading.yaml_file import parse_value

    model = {key: value for key, value in given.items() if value is not None}
    for setting in settings:
        key, value = split_pair(setting, "precision=fp16")
        model[key] = parse_value(value)
    reserve_stdout()  # An engine may print.
    has_failed = False
    for finding in conform(model, reference, tolerance):
        if finding.failure is None:
            print_lines([f"ok      {finding.claim}"])
        else:
            print_lines([f"FAILED  {finding.claim}", *f"        {finding.failure}".split("\n")])
            has_failed = True
    click.get_current_context().exit(int(has_failed))
