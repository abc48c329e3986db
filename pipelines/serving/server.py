"""The server's life: everything starts before the pipelines load, so that their floor includes it; a signal drains."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import uvicorn

from tightrope.runtime.runtime import Runtime
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.units import format_size
from tightrope.serving.connection import HttpConnection
from tightrope.serving.limits import CHUNK_BYTES, MOST_CONNECTIONS, Limits
from tightrope.serving.reloading import Loader, reload
from tightrope.serving.service import Service
from tightrope.serving.web import application

if TYPE_CHECKING:
    import grpc

_log = logging.getLogger("tightrope")


class _Uvicorn(uvicorn.Server):
    """A uvicorn server that leaves signals to the command."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


class Server:
    """The HTTP server, and the gRPC one if it is asked for. Making it binds the ports, and `run` answers on them."""

    _load: Loader

    def __init__(
        self, runtime: Runtime, limits: Limits, host: str, port: int, grpc_port: int | None, token: str | None
    ) -> None:
        self._service = Service(limits, token, runtime.manager.trim_heap)
        self._signals: list[int] = []
        self._is_asked_to_reload = False
        self._grpc: grpc.aio.Server | None = None
        connection: Any = partial(HttpConnection, limits.client_seconds)
        config = uvicorn.Config(
            application(self._service),
            http=connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=2 * MOST_CONNECTIONS,
            h11_max_incomplete_event_size=CHUNK_BYTES,
        )
        config.load()
        self._http = _Uvicorn(config)
        with ExitStack() as resources:
            self._socket = resources.enter_context(_bound(host, port))
            self._runner = resources.enter_context(asyncio.Runner())
            address, port = self._socket.getsockname()[:2]
            if token is None and not ipaddress.ip_address(address).is_loopback:
                _log.warning("anyone who can reach %s may use this server; TIGHTROPE_TOKEN sets a token", address)
            address = f"[{address}]" if ":" in address else address
            self._addresses = [f"http://{address}:{port}"]
            if grpc_port is not None:
                os.environ.setdefault("GRPC_VERBOSITY", "NONE")
                os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # The prepare child never uses it.
                from tightrope.serving import rpc

                server, grpc_port = self._runner.run(rpc.start(self._service, address, grpc_port))
                resources.callback(lambda: self._runner.run(server.stop(None)))
                self._grpc = server
                self._addresses.append(f"grpc://{address}:{grpc_port}")
            self._resources = resources.pop_all()

    def load(self, load: Loader) -> None:
        """Load the pipelines. Only the service keeps them, so that those which are replaced later can close."""
        self._load = load
        self._service.add(load())

    def run(self) -> int:
        """Serve until `stop` is called, and give the exit status."""
        gc.collect()
        gc.freeze()  # Requests collect garbage often, and need not look at all this again.
        self._runner.run(self._serve())
        return 128 + signal.SIGINT if signal.SIGINT in self._signals else 0

    def stop(self, number: int) -> None:
        """Stop as the signal with this number asks: a first SIGTERM lets requests finish, and any other does not."""
        self._signals.append(number)
        self._service.is_draining = True

    def reload(self) -> None:
        """Have the pipelines loaded again, as soon as no other load is under way. A signal's handler may call it."""
        self._is_asked_to_reload = True

    async def _serve(self) -> None:
        service = self._service
        self._socket.listen(MOST_CONNECTIONS)
        http = asyncio.create_task(self._http.serve([self._socket]))
        _log.info("requests may have up to %s", format_size(service.limits.largest_body))
        _log.info("serving %s on %s", ", ".join(service.served), " and ".join(self._addresses))
        reloading: asyncio.Task[None] | None = None
        while not self._signals and not http.done():
            await asyncio.wait([http], timeout=0.1)
            if reloading and not reloading.done():
                # The pipelines may have to wait for it, and their requests must not be refused for that.
                for name in service.served:
                    service.note_progress(name)
            elif self._is_asked_to_reload:
                self._is_asked_to_reload = False
                reloading = asyncio.create_task(reload(service, self._load))
            service.shed_load()
        _log.info("stopping, once %d requests have finished", service.memory.requests)
        self._http.should_exit = True
        seconds = service.limits.drain_seconds
        drained = asyncio.gather(http, self._stop_grpc(seconds))
        deadline = asyncio.get_running_loop().time() + seconds
        # Ctrl-C and a second signal do not wait.
        while not drained.done() and self._signals == [signal.SIGTERM] and drained.get_loop().time() < deadline:
            await asyncio.wait([drained], timeout=0.1)
        for connection in list(self._http.server_state.connections):
            connection.transport.abort()
        await self._stop_grpc(None)
        await drained

    async def _stop_grpc(self, grace_seconds: float | None) -> None:
        if self._grpc:
            await self._grpc.stop(grace_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()


def _bound(host: str, port: int) -> socket.socket:
    """Bind a socket without listening, so that a port in use is found at once but no client connects yet."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # IPv4 first.
        with ExitStack() as resources:
            listener = resources.enter_context(socket.socket(family, kind, protocol))
            if os.name == "posix":
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            resources.pop_all()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TightropeError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None
    return listener
