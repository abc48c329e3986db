"""The HTTP routes."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from http import HTTPStatus
from itertools import chain

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tightrope.json_text import json_pieces
from tightrope.reports.media import file_of
from tightrope.schemas.errors import did_you_mean
from tightrope.schemas.types import RecordType
from tightrope.schemas.values import Record
from tightrope.serving.encoded import MEDIA_TYPES, content_of, with_base64_files
from tightrope.serving.exchange import Exchange, InferenceEndpoint, stated_length
from tightrope.serving.messages import Scheduling, UploadQuery, validated
from tightrope.serving.openai import chat, speech, transcriptions
from tightrope.serving.openai.common import PREFIX, error_of
from tightrope.serving.openapi import openapi
from tightrope.serving.refusal import Refusal, server_fault
from tightrope.serving.request_memory import Lease
from tightrope.serving.rest import JSON_LENGTH, Reply, read_request, reply_to
from tightrope.serving.served import Served
from tightrope.serving.service import ItemOptions, Service
from tightrope.serving.tensors import configuration_of
from tightrope.serving.uploads import read_upload

_PROBES = ("/v2/health/live", "/v2/health/ready")  # They need no token.
_ADVICE = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def application(service: Service) -> ASGIApp:
    """Build the ASGI application that answers for the service."""

    def get(path: str, content: Callable[[Mapping[str, str]], object]) -> Route:
        async def endpoint(request: Request) -> Response:
            return _json(content(request.path_params))

        return Route(path, endpoint)

    async def ready(_: Request) -> Response:
        is_ready = service.is_ready()
        return _json({"ready": is_ready}, 200 if is_ready else 503)

    async def model_ready(request: Request) -> Response:
        name = service.find(**request.path_params).name
        if trouble := service.trouble_with(name):
            return _json({"name": name, "ready": False, "error": trouble}, 503)
        return _json({"name": name, "ready": True})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"there is no {request.method} {request.scope['path'][:200]}; /openapi.json lists the routes"
        status = HTTPStatus(error.status_code)
        return _json(_error_for(request, Refusal(message, status)), status, error.headers)

    async def refused(request: Request, refusal: Exception) -> Response:
        assert isinstance(refusal, Refusal)
        headers = dict(_ADVICE.get(refusal.status, {}))
        if refusal.closes_connection:
            headers["connection"] = "close"
        return _json(_error_for(request, refusal), refusal.status, headers)

    async def failed(request: Request, error: Exception) -> Response:
        return await refused(request, server_fault(error))

    started = int(time.time())

    def openai_model(name: str) -> dict[str, object]:
        return {"id": service.find(name).name, "object": "model", "created": started, "owned_by": "tightrope"}

    routes = [
        get(_PROBES[0], lambda _: {"live": True}),
        Route(_PROBES[1], ready),
        get("/v2", lambda _: service.metadata),
        get("/openapi.json", lambda _: openapi(service)),
        Route("/metrics", metrics),
        Route("/run/{name}", InferenceEndpoint(service, _answer_upload), methods=["POST"]),
        get("/v1/models", lambda _: {"object": "list", "data": [openai_model(name) for name in service.served]}),
        get("/v1/models/{name}", lambda named: openai_model(**named)),
        Route("/v1/chat/completions", InferenceEndpoint(service, chat.answer), methods=["POST"]),
        Route("/v1/audio/transcriptions", InferenceEndpoint(service, transcriptions.answer), methods=["POST"]),
        Route("/v1/audio/speech", InferenceEndpoint(service, speech.answer), methods=["POST"]),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{wanted_version}"):
        routes += [
            get(model, lambda named: service.find(**named).metadata()),
            get(f"{model}/config", lambda named: configuration_of(service.find(**named).metadata())),
            Route(f"{model}/ready", model_ready),
            Route(f"{model}/infer", InferenceEndpoint(service, _answer_protocol), methods=["POST"]),
        ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: no_route, Refusal: refused, Exception: failed})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        handler: ASGIApp = app
        try:
            if scope["path"] not in _PROBES:
                service.authorize(Headers(scope=scope).get("authorization", ""))
        except Refusal as refusal:
            handler = await refused(Request(scope), refusal)
        await handler(scope, receive, send)

    return guarded


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content) + "\n", status, headers, "application/json")


def _error_for(request: Request, refusal: Refusal) -> Mapping[str, object]:
    """Give a refusal's body, in the form that the route's clients expect."""
    if request.scope["path"].startswith(PREFIX):
        return error_of(refusal)
    named = {"input": request.state.label} if hasattr(request.state, "label") else {}
    return {**named, "error": str(refusal)}


async def _answer_protocol(exchange: Exchange) -> Reply:
    """Answer a request of the Open Inference Protocol."""
    served, lease = exchange.find(**exchange.http.path_params), exchange.lease
    request, item = read_request(served, exchange.body, stated_length(exchange.http, JSON_LENGTH), lease)
    exchange.body.clear()
    encode, options = partial(reply_to, served, request, lease), ItemOptions(served.outputs_for(request))
    return await exchange.service.infer(served, item, request.parameters or Scheduling(), lease, encode, options)


async def _answer_upload(exchange: Exchange) -> Reply:
    """Answer a request of the plain route, /run/NAME."""
    http, lease = exchange.http, exchange.lease
    served = exchange.find(**http.path_params)
    unknown = [name[:100] for name in http.query_params if name not in UploadQuery.model_fields]
    if unknown:
        raise Refusal(f"there is no parameter {unknown[0]!r}{did_you_mean(unknown[0], UploadQuery.model_fields)}")
    query = validated(UploadQuery, dict(http.query_params))
    if query.sequence_id == "0":
        query.sequence_id = 0
    names = query.outputs.split(",") if query.outputs else list(served.outputs)
    served.check_outputs(names)
    http.state.label, item = read_upload(served, exchange.body, http.headers.get("content-type", ""), lease)
    exchange.body.clear()

    def encode(result: Record) -> Reply:
        outputs = {name: result[name] for name in names}
        if (accepted := http.headers.get("accept", "")) in MEDIA_TYPES.values():
            return _sole_file(served, outputs, accepted, lease)
        if query.encode:
            outputs = with_base64_files(outputs, RecordType(served.outputs), lease)
        return Reply(chain(json_pieces({"input": http.state.label, "outputs": outputs}), "\n"))

    return await exchange.service.infer(served, item, query, lease, encode, ItemOptions(names))


def _sole_file(served: Served, outputs: Mapping[str, object], media_type: str, lease: Lease) -> Reply:
    """Answer with the one output that is a file of this type."""
    files = (file_of(value, served.outputs[name]) for name, value in outputs.items())
    fitting = [file for file in files if file and MEDIA_TYPES[file.suffix] == media_type]
    if len(fitting) != 1:
        message = f"{len(fitting)} outputs are {media_type}; choose one with ?outputs=NAME, or ask for ?encode=true"
        raise Refusal(message, HTTPStatus.NOT_ACCEPTABLE)
    content = content_of(fitting[0], lease)
    return Reply([memoryview(content)], {"content-type": media_type, "content-length": str(len(content))})
