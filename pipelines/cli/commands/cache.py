"""`tightrope cache`."""

import click

from tightrope.reports.text import printable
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
    width = max((len(entry.kind) for entry in entries), default=0)
    for entry in entries:
        click.echo(printable(f"{format_size(entry.nbytes):>8}  {entry.kind:<{width}}  {entry.label}"))
    click.echo(printable(f"{format_size(sum(entry.nbytes for entry in entries)):>8}  in {cache.cache_root()}"))


@command.command()
def clear() -> None:
    """Empty the cache. The next run prepares its models again."""
    from tightrope.runtime import cache

    click.echo(printable(f"freed {format_size(cache.clear())} in {cache.cache_root()}"))
