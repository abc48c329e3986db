"""`tightrope cache`."""

import click

from tightrope.cli.terminal import print_lines
from tightrope.reports.text import table_lines
from tightrope.schemas.units import format_size


@click.group()
def command() -> None:
    """List or clear the prepared models.

    TIGHTROPE_CACHE moves the cache.
    """


@command.command("list")
def list_entries() -> None:
    """Show what the cache holds, and where it is."""
    from tightrope.runtime import cache

    entries = cache.entries()
    rows = [(format_size(entry.nbytes).rjust(8), entry.kind, entry.label) for entry in entries]
    total = format_size(sum(entry.nbytes for entry in entries))
    print_lines([*table_lines(rows), f"{total:>8}  in {cache.cache_root()}"])


@command.command()
def clear() -> None:
    """Empty the cache, but for what running pipelines use. The next run prepares its models again."""
    from tightrope.runtime import cache

    cleared = cache.clear()
    print_lines([f"freed {format_size(cleared.freed_bytes)} in {cache.cache_root()}"])
    if cleared.held_bytes:
        print_lines([f"kept {format_size(cleared.held_bytes)} that running pipelines use; clear again when they end"])
