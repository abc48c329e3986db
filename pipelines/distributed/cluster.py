"""Joining a Ray cluster, or starting one that talks to nothing beyond this machine."""

from __future__ import annotations

import importlib.util
import logging
import os
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from tightrope.schemas.errors import EngineError

LOCAL = "local"

log = logging.getLogger("tightrope")


@contextmanager
def kept_to_loopback() -> Iterator[None]:
    """Keep a cluster that is started inside this block from talking beyond this machine.

    Ray reads the variables as it is imported, so enter this first.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name it holds on Linux too. Ray otherwise finds its address by a socket aimed at a public DNS server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    from ray._private.node import Node

    # Even with the dashboard and usage statistics off, Ray starts a process that asks the cloud providers' metadata
    # addresses where it is. No option prevents that, and nothing here needs the process.
    start = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Node.start_api_server = start  # type: ignore[method-assign]


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to Ray for the length of the block.

    It changes Ray's settings and the environment, so it is only for a program that owns its process.
    """
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas"))):
        raise EngineError("--ray needs Ray Data: pip install 'tightrope[ray]'")
    if "://" in address:
        raise EngineError("Ray Data does not work through Ray Client; run this on a node, with --ray auto or HOST:PORT")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # It would upload the current folder, photos and all.
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # `max_restarts` has no other spelling yet.
    is_verbose, on_sigterm = log.isEnabledFor(logging.DEBUG), signal.getsignal(signal.SIGTERM)
    with kept_to_loopback() if address == LOCAL else nullcontext():
        import ray
        import ray.data

        try:
            ray.init(address, include_dashboard=False, logging_level=logging.INFO if is_verbose else logging.ERROR)
        except Exception as error:  # A slow start raises a bare one.
            raise EngineError(f"cannot reach Ray at {address!r}: {error}") from error
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts in its own.
    if not is_verbose:
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # One long video may take hours.
    try:
        yield
    finally:
        ray.shutdown()


def actors_that_fit(options: Mapping[str, Any]) -> int:
    """Count the actors with these options that the nodes now alive have room for."""
    import ray

    names = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
    wanted = {resource: options[option] for option, resource in names.items() if option in options}
    wanted |= options.get("resources", {})
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return sum(int(min(node.get(name, 0) // amount for name, amount in wanted.items())) for node in alive)
