"""`tightrope serve`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tightrope.batch.setup import Setup
from tightrope.cli.options import common_options
from tightrope.cli.signals import exit_within, on_stop_signals
from tightrope.schemas.errors import BudgetError, TightropeError, did_you_mean
from tightrope.schemas.units import format_size, parse_size
from tightrope.serving.limits import LEAST_REQUEST_MEMORY, Limits

if TYPE_CHECKING:
    from tightrope import Pipeline
    from tightrope.schemas.document import Document

_EXTRAS = {"serve": ("starlette", "uvicorn", "prometheus_client", "python_multipart"), "grpc": ("grpc",)}
_EXIT_SECONDS = 2  # For work that cannot be interrupted, once nobody waits for it.
_PORT = click.IntRange(0, 65535)
_SECONDS = click.FloatRange(0, 1_000_000, min_open=True)


def _request_memory(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    try:
        size = None if text is None else parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if size is not None and size < LEAST_REQUEST_MEMORY:
        raise click.BadParameter(f"it must be at least {format_size(LEAST_REQUEST_MEMORY)}")
    return size


def _token(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    token = None if text is None else text.strip()  # One that was read from a file ends in a newline.
    if token is not None and not (token and token.isascii() and token.isprintable()):
        raise click.BadParameter("it must be printable ASCII, and not empty")
    return token


def _number(flag: str, name: str, default: float, meaning: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make an option that is a count if its default is an int, and otherwise a time in seconds."""
    is_count = isinstance(default, int)
    kind = click.IntRange(min=1) if is_count else _SECONDS
    metavar = "N" if is_count else "SECONDS"
    return click.option(flag, name, metavar=metavar, type=kind, default=default, show_default=True, help=meaning)


@click.command()
@click.argument("sources", metavar="PIPELINE...", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", metavar="N", type=_PORT, default=8000, show_default=True, help="For HTTP; 0 takes a free one.")
@click.option("--grpc-port", metavar="N", type=_PORT, help="Serve gRPC too, on this port.")
@click.option("--token", envvar="TIGHTROPE_TOKEN", show_envvar=True, callback=_token, help="Require this bearer token.")
@click.option(
    "--request-memory",
    "stated_request_memory",
    metavar="SIZE",
    callback=_request_memory,
    help="The part of the budget for requests and answers; a twelfth unless given. A request may be a third of it.",
)
@_number("--max-requests", "most_requests", 128, "Requests under way at once.")
@_number("--max-streams", "most_streams", 256, "Sequences open at once.")
@_number("--stream-timeout", "stream_seconds", 60.0, "How long a sequence may be idle.")
@_number("--client-timeout", "client_seconds", 30.0, "How long a client has to send a request, or take an answer.")
@_number("--drain-timeout", "drain_seconds", 25.0, "How long requests have to finish after SIGTERM.")
@_number("--stuck-timeout", "stuck_seconds", 30.0, "How long a pipeline may finish no item and still be ready.")
@click.option("--idle", metavar="SECONDS", type=_SECONDS, help="Give memory back after this long with no work.")
@common_options
def command(
    sources: Sequence[str],
    host: str,
    port: int,
    grpc_port: int | None,
    token: str | None,
    idle: float | None,
    setup: Setup,
    **given: Any,
) -> None:
    """Serve pipelines by the Open Inference Protocol (KServe v2) and OpenAI's routes, all inside one budget.

    Each is named by its file's stem. --set applies to all of them, and --set NAME:PATH=VALUE to one.
    SIGHUP loads their files and models again.
    """
    extras = ["serve"] if grpc_port is None else ["serve", "grpc"]
    if not all(find_spec(module) for extra in extras for module in _EXTRAS[extra]):
        raise TightropeError(f"the server's libraries are missing; install tightrope[{','.join(extras)}]")
    from tightrope import Runtime
    from tightrope.serving.server import Server

    memory = _largest_by_place([setup.budget(document) for document in _documents(sources, setup).values()])
    limits = Limits(budget=memory.get("host"), has_grpc=grpc_port is not None, **given)
    with (
        Runtime(
            memory or None,
            whole_process=True,
            set_aside=limits.set_aside,
            max_pending=limits.most_requests,
            max_pending_bytes=limits.request_memory,
            idle=idle,
        ) as runtime,
        Server(runtime, limits, host, port, grpc_port, token) as server,
    ):

        def load() -> dict[str, Pipeline]:
            current = _documents(sources, setup)
            return dict(zip(current, setup.load_together(list(current.values()), runtime), strict=True))

        if sys.platform != "win32":
            signal.signal(signal.SIGHUP, lambda *_: server.reload())
        try:
            server.load(load)
        except BudgetError as error:
            raise limits.restated(error) from None
        on_stop_signals(server.stop)
        status = server.run()
        exit_within(_EXIT_SECONDS, status)
    sys.exit(status)


def _largest_by_place(budgets: Sequence[dict[str, int]]) -> dict[str, int]:
    places = dict.fromkeys(place for budget in budgets for place in budget)
    return {place: max(budget.get(place, 0) for budget in budgets) for place in places}


def _documents(sources: Sequence[str], setup: Setup) -> dict[str, Document]:
    """Load each pipeline with the `--set` options that apply to it, and key it by its name."""
    stems = [Path(source).stem for source in sources]
    scoped = []
    for key, value in setup.overrides.items():
        name, _, path = key.rpartition(":")
        scoped.append((name, path, value))
        if name and name not in stems:
            raise click.UsageError(f"--set names the pipeline {name!r}, which is not served{did_you_mean(name, stems)}")
    documents: dict[str, Document] = {}
    for source, stem in zip(sources, stems, strict=True):
        own = {path: value for name, path, value in scoped if name in ("", stem)}
        document = replace(setup, overrides=own).load(source)
        if document.name in documents:
            raise click.UsageError(f"two pipelines would be named {document.name!r}; rename one of the files")
        documents[document.name] = document
    return documents
