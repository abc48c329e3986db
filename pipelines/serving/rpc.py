"""The gRPC service.

Every method is registered as streaming, which is the same on the wire. A unary handler would be called only after
its message had been read, too late to refuse it, and would return before its answer had been sent.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from http import HTTPStatus
from typing import Any

import grpc
from grpc import StatusCode

from tightrope.schemas.errors import TightropeError
from tightrope.schemas.values import Record
from tightrope.serving.limits import CHUNK_BYTES, MOST_GRPC_CONNECTIONS
from tightrope.serving.messages import InferenceRequest, Scheduling, validated
from tightrope.serving.protos import SERVICE, message, parsed
from tightrope.serving.refusal import TOO_LARGE, Refusal, server_fault
from tightrope.serving.request_memory import Lease
from tightrope.serving.served import VERSION, Served
from tightrope.serving.service import ItemOptions, RequestContext, Service
from tightrope.serving.tensors import configuration_of

_Context = Any  # grpc.aio.ServicerContext, whose stubs lack `read`'s end marker.
_CODES = {
    HTTPStatus.BAD_REQUEST: StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: StatusCode.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
}
_HEALTH_SERVICE = "grpc.health.v1.Health"
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"  # Its HealthCheckResponse, whose one field is the status.
_DETAILS_LENGTH = 600  # They travel in a header, which clients limit.


async def start(service: Service, host: str, port: int) -> tuple[grpc.aio.Server, int]:
    """Start the gRPC server, and give it with its port. `host` is spelled as in a URL."""
    limits = service.limits
    options = {
        "grpc.so_reuseport": 0,  # Or a second server would silently share the port.
        "grpc.max_receive_message_length": limits.largest_body,
        "grpc.max_allowed_incoming_connections": MOST_GRPC_CONNECTIONS,
        "grpc.max_concurrent_streams": limits.most_requests,
        # A call that has not been admitted can send only this much, and none can grow by being unpacked.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": CHUNK_BYTES,
        "grpc.compression_enabled_algorithms_bitset": 1,
        "grpc.max_metadata_size": CHUNK_BYTES,
        **dict.fromkeys(
            ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.server_handshake_timeout_ms"),
            max(1000, int(limits.client_seconds * 1000)),
        ),
    }
    methods = _Methods(service)
    handlers: dict[str, Any] = {
        name: grpc.stream_stream_rpc_method_handler(partial(_handle, method))
        for name, method in {
            "ServerLive": methods.server_live,
            "ServerReady": methods.server_ready,
            "ServerMetadata": methods.server_metadata,
            "ModelReady": methods.model_ready,
            "ModelMetadata": methods.model_metadata,
            "ModelConfig": methods.model_config,
            "ModelInfer": methods.model_infer,
        }.items()
    }
    server = grpc.aio.server(options=list(options.items()))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
    health: dict[str, Any] = {"Check": grpc.stream_stream_rpc_method_handler(partial(_handle, methods.health))}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_HEALTH_SERVICE, health)])
    try:
        bound = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise TightropeError(f"cannot listen on {host}:{port}; choose another --grpc-port") from None
    await server.start()
    return server, bound


async def _handle(method: Callable[[_Context], Awaitable[None]], _: object, context: _Context) -> None:
    try:
        await method(context)
    except Exception as error:
        refusal = error if isinstance(error, Refusal) else server_fault(error)
        context.set_code(_CODES.get(refusal.status, StatusCode.INTERNAL))
        context.set_details(str(refusal)[:_DETAILS_LENGTH].encode(errors="backslashreplace").decode())


class _Methods:
    """The protocol's methods. The first four do not read their requests, so they work under any load."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def server_live(self, context: _Context) -> None:
        await _write(context, "ServerLiveResponse", live=True)

    async def server_ready(self, context: _Context) -> None:
        await _write(context, "ServerReadyResponse", ready=self._service.is_ready())

    async def health(self, context: _Context) -> None:
        await context.write(_SERVING if self._service.is_ready() else _NOT_SERVING)

    async def server_metadata(self, context: _Context) -> None:
        self._authorize(context)
        await _write(context, "ServerMetadataResponse", **self._service.metadata)

    async def model_ready(self, context: _Context) -> None:
        with await self._admit(context) as lease:
            asked = await self._read(context, "ModelReadyRequest", lease)
            is_served = asked.name in self._service.served and asked.version in ("", VERSION)
            is_ready = is_served and not self._service.trouble_with(asked.name)
            await _write(context, "ModelReadyResponse", ready=is_ready)

    async def model_metadata(self, context: _Context) -> None:
        with await self._admit(context) as lease:
            asked = await self._read(context, "ModelMetadataRequest", lease)
            await _write(context, "ModelMetadataResponse", **self._service.find(asked.name, asked.version).metadata())

    async def model_config(self, context: _Context) -> None:
        with await self._admit(context) as lease:
            asked = await self._read(context, "ModelConfigRequest", lease)
            config = configuration_of(self._service.find(asked.name, asked.version).metadata())
            await _write(context, "ModelConfigResponse", config=config)

    async def model_infer(self, context: _Context) -> None:
        service = self._service
        with service.counted("grpc") as counted, await self._admit(context) as lease:
            given = await self._read(context, "ModelInferRequest", lease)
            served, request, item = self._unpacked(given, counted, lease)
            del given  # The lease is about to cover only the item.
            encode = partial(_answer, served, request, lease)
            scheduling, options = request.parameters or Scheduling(), ItemOptions(served.outputs_for(request))
            await context.write(await service.infer(served, item, scheduling, lease, encode, options))

    def _authorize(self, context: _Context) -> None:
        self._service.authorize(dict(context.invocation_metadata() or ()).get("authorization", ""))

    async def _admit(self, context: _Context) -> Lease:
        self._authorize(context)
        return await self._service.admit(self._service.limits.largest_body)

    async def _read(self, context: _Context, name: str, lease: Lease) -> Any:
        """Read and parse the call's message. grpcio shows neither its length nor its progress, so it counts in full."""
        limits = self._service.limits
        await lease.grow_to(limits.largest_body, limits.largest_body)
        try:
            async with lease.waiting_on_client(limits.client_seconds):
                data = await context.read()
        except TimeoutError:
            raise self._service.too_slow() from None
        if not isinstance(data, bytes):  # grpcio has already answered if it was too large.
            raise Refusal("the call has no message, or one that is too large or compressed")
        lease.resize(2 * len(data), was_used=False)
        return parsed(name, data, lease)

    def _unpacked(
        self, given: Any, counted: RequestContext, lease: Lease
    ) -> tuple[Served, InferenceRequest, dict[str, Any]]:
        """Give the pipeline that a ModelInferRequest names, the request as HTTP would state it, and its item."""
        served = self._service.find(given.model_name, given.model_version)
        counted.name = served.name
        inputs = [
            {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape[:64], "parameters": _plain(tensor)}
            for tensor in given.inputs
        ]
        outputs = [{"name": output.name, "parameters": _plain(output)} for output in given.outputs]
        fields = {"id": given.id, "parameters": _plain(given), "inputs": inputs, "outputs": outputs}
        request = validated(InferenceRequest, fields)
        raws: list[memoryview | None] = [memoryview(raw) for raw in given.raw_input_contents]
        if raws and len(raws) != len(inputs):
            raise Refusal(f"there are {len(inputs)} inputs, but {len(raws)} entries in `raw_input_contents`")
        for tensor, stated in zip(request.inputs, given.inputs, strict=True):
            filled = stated.contents.ListFields()
            if len(filled) > 1:
                raise Refusal(f"the input {tensor.name!r} has contents of several types")
            if filled or not raws:
                tensor.data = filled[0][1] if filled else []
                lease.add(8 * len(tensor.data))
        return served, request, served.item_of(request, raws or [None] * len(inputs), lease)


def _plain(owner: Any) -> Mapping[str, object]:
    """Give a message's `parameters` as plain values."""
    return {name: value for name, parameter in owner.parameters.items() for _, value in parameter.ListFields()}


def _answer(served: Served, request: InferenceRequest, lease: Lease, result: Record) -> bytes:
    """Serialise the ModelInferResponse for a result."""
    answer = message("ModelInferResponse", model_name=served.name, model_version=VERSION, id=request.id)
    for name in served.outputs_for(request):
        output = served.output(request, name, result[name], lease)
        raw = output.raw(lease)
        lease.add(3 * sum(map(len, raw)))  # In the message, in the encoder's buffer, and as bytes.
        answer.outputs.add(**output.header())
        answer.raw_output_contents.append(b"".join(raw))
    serialized: bytes = answer.SerializeToString()
    return serialized


async def _write(context: _Context, name: str, /, **fields: Any) -> None:
    await context.write(message(name, **fields).SerializeToString())
