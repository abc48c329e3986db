"""`tightrope prepare`."""

import click

from tightrope.batch.setup import Setup
from tightrope.cli.options import common_options
from tightrope.cli.terminal import print_lines


@click.command()
@click.argument("source", metavar="PIPELINE")
@common_options
def command(source: str, setup: Setup) -> None:
    """Download and prepare a pipeline's models ahead of a run.

    This also looks for newer revisions of the models that come from the hub.
    """
    from tightrope.pipeline import view_of
    from tightrope.runtime.build_graph import refresh

    document = setup.load(source)
    refresh(document)
    with setup.open(document) as pipeline:
        # This prepares the cut variants too, which a smaller budget will want.
        view_of(pipeline).runtime.smallest_budgets(may_prepare=True)
        print_lines([f"{source}: ready"])
