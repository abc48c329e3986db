"""`tightrope plan`."""

import json
from pathlib import Path

import click

from tightrope.batch.setup import Setup
from tightrope.cli.options import common_options
from tightrope.cli.streams import OutputFile
from tightrope.cli.terminal import print_lines


@click.command()
@click.argument("source", metavar="PIPELINE")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON, with every segment.")
@click.option("--mermaid", is_flag=True, help="Print the graph as a Mermaid flowchart.")
@click.option(
    "--html",
    metavar="FILE",
    type=OutputFile(),
    help="Also write a page that draws the graph and its memory.",
)
@common_options
def command(source: str, as_json: bool, mermaid: bool, html: Path | None, setup: Setup) -> None:
    """Show each step, what it loads and unloads, and the peak memory."""
    if as_json and mermaid:
        raise click.UsageError("--json and --mermaid both print the plan; choose one")
    if html and html.suffix.lower() not in (".html", ".htm") and html.is_file() and html.stat().st_size:
        raise click.UsageError(f"--html would overwrite {str(html)!r}, which is not a page; name one such as plan.html")
    from tightrope.pipeline import view_of
    from tightrope.reports.plan import report

    with setup.open(setup.load(source)) as pipeline:
        plan = report(view_of(pipeline), may_prepare=True)
    if html:
        html.write_text(plan.to_html(), encoding="utf-8", errors="backslashreplace")
    if as_json:
        text = json.dumps(plan.to_dict())
    elif mermaid:
        text = plan.to_mermaid()
    else:
        text = str(plan)
    print_lines(text.split("\n"))
