"""The OpenAPI description of the HTTP routes, with each pipeline's own inputs."""

from __future__ import annotations

from typing import Any

from tightrope.nodes.input_kind import InputKind, WireForm
from tightrope.serving.messages import InferenceRequest, UploadQuery
from tightrope.serving.openai.chat import ChatRequest
from tightrope.serving.openai.speech import SpeechRequest
from tightrope.serving.openai.transcriptions import TranscriptionRequest
from tightrope.serving.rest import JSON_LENGTH
from tightrope.serving.served import Served
from tightrope.serving.service import Service

_Schema = dict[str, Any]
_TEXT = {"type": "string"}
_FILE = {"type": "string", "format": "binary"}


def _object(**properties: _Schema) -> _Schema:
    return {"type": "object", "properties": properties}


def _list(items: _Schema) -> _Schema:
    return {"type": "array", "items": items}


def _json(schema: _Schema) -> _Schema:
    return {"application/json": {"schema": schema}}


def _named(name: str) -> _Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _operation(summary: str, content: _Schema, **more: Any) -> _Schema:
    refusal = {"description": "A refusal, with its cause.", "content": _json(_named("Error"))}
    responses = {"200": {"description": "OK", "content": content}, "default": refusal}
    return {"summary": summary, "responses": responses, **more}


def openapi(service: Service) -> _Schema:
    """Describe all the routes of a service."""
    request = InferenceRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    tensor = {"name": _TEXT, "datatype": _TEXT, "shape": _list({"type": "integer"})}
    tensors, flag = _list(_object(**tensor)), {"type": "boolean"}
    outputs = _list(_object(**tensor, data=_list({}), parameters={"type": "object"}))
    schemas = request.pop("$defs") | {
        "InferenceRequest": request,
        "InferenceResponse": _object(model_name=_TEXT, model_version=_TEXT, id=_TEXT, outputs=outputs),
        "ModelMetadata": _object(name=_TEXT, versions=_list(_TEXT), platform=_TEXT, inputs=tensors, outputs=tensors),
        "Error": _object(error={"oneOf": [_TEXT, _object(message=_TEXT, type=_TEXT)]}),
    }
    about = _object(name=_TEXT, version=_TEXT, extensions=_list(_TEXT))
    paths = {
        "/v2": {"get": _operation("The server's metadata", _json(about))},
        "/v2/health/live": {"get": _operation("Whether it is alive", _json(_object(live=flag)), security=[])},
        "/v2/health/ready": {"get": _operation("Whether all are ready", _json(_object(ready=flag)), security=[])},
        "/metrics": {"get": _operation("Metrics for Prometheus", {"text/plain": {"schema": _TEXT}})},
    }
    paths |= _openai_paths(schemas)
    for served in service.served.values():
        paths |= _paths_of(served)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tightrope", "version": service.metadata["version"]},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [] if service.token is None else [{"token": []}],
    }


def _openai_paths(schemas: dict[str, _Schema]) -> dict[str, _Schema]:
    """Describe OpenAI's routes, and add the schemas that they name."""
    chat, speech, form = (
        kind.model_json_schema(ref_template="#/components/schemas/{model}")
        for kind in (ChatRequest, SpeechRequest, TranscriptionRequest)
    )
    schemas |= chat.pop("$defs")
    form["properties"]["file"] = _FILE
    form["required"].append("file")

    def post(summary: str, body: _Schema, answer: _Schema) -> _Schema:
        answers = answer | {"text/event-stream": {"schema": _TEXT}}
        return {"post": _operation(summary, answers, requestBody={"required": True, "content": body})}

    text = _json(_object(text=_TEXT))
    return {
        "/v1/models": {"get": _operation("The pipelines, as OpenAI's models", _json(_object(data=_list({}))))},
        "/v1/chat/completions": post("Continue a conversation", _json(chat), _json(_object(choices=_list({})))),
        "/v1/audio/transcriptions": post("Transcribe a recording", {"multipart/form-data": {"schema": form}}, text),
        "/v1/audio/speech": post("Speak a text", _json(speech), {"audio/*": {"schema": _FILE}}),
    }


def _paths_of(served: Served) -> dict[str, _Schema]:
    model, binary = f"/v2/models/{served.name}", {"application/octet-stream": {"schema": _FILE}}
    infer = _operation(
        "Run one item, by the Open Inference Protocol",
        _json(_named("InferenceResponse")) | binary,
        parameters=[{"name": JSON_LENGTH, "in": "header", "schema": {"type": "integer"}}],
        requestBody={"required": True, "content": _json(_named("InferenceRequest")) | binary},
    )
    form = _object(**{name: _part(kind) for name, kind in served.inputs.items()}) | {"required": list(served.inputs)}
    bodies: _Schema = {"multipart/form-data": {"schema": form}}
    if len(served.inputs) == 1:
        bodies |= binary
    results = _object(**{name: {"description": str(kind)} for name, kind in served.outputs.items()})
    queries = UploadQuery.model_json_schema()["properties"]
    run = _operation(
        "Run one uploaded item",
        _json(_object(input={}, outputs=results)),
        parameters=[{"name": name, "in": "query", "schema": schema} for name, schema in queries.items()],
        requestBody={"required": True, "content": bodies},
    )
    ready = _json(_object(name=_TEXT, ready={"type": "boolean"}))
    return {
        model: {"get": _operation("The pipeline's inputs and outputs", _json(_named("ModelMetadata")))},
        f"{model}/config": {"get": _operation("The same, as Triton's ModelConfig", _json({"type": "object"}))},
        f"{model}/ready": {"get": _operation("Whether the pipeline is ready", ready)},
        f"{model}/infer": {"post": infer},
        f"/run/{served.name}": {"post": run},
    }


def _part(kind: InputKind) -> _Schema:
    """Describe an input's part of a form."""
    if kind.wire_form is WireForm.TEXT:
        return _TEXT
    file = "A .npy file" if kind.wire_form is WireForm.TENSOR else "A file"
    return _FILE | {"description": f"{file} of {kind.describe()}."}
