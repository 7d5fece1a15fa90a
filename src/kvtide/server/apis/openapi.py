"""The OpenAPI document. Routes read their bodies themselves, under limits, so FastAPI does not know their fields."""

import warnings
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from kvtide import __version__
from kvtide.server.apis.anthropic.fields import CountFields, MessagesFields
from kvtide.server.apis.openai.chat import ChatFields
from kvtide.server.apis.openai.completions import CompletionFields
from kvtide.server.apis.responses.fields import ResponsesFields
from kvtide.server.apis.tokenize import DetokenizeFields, TokenizeFields
from kvtide.server.http.body import Fields
from kvtide.server.service import Service

_GENERATING: dict[str, type[Fields]] = {
    "/v1/completions": CompletionFields,
    "/v1/chat/completions": ChatFields,
    "/v1/responses": ResponsesFields,
    "/v1/messages": MessagesFields,
}
_BODIES: dict[str, list[type[Fields]]] = {
    **{path: [fields] for path, fields in _GENERATING.items()},
    **{path: [*_GENERATING.values()] for path in ("/v1/cache/warm", "/v1/cache/explain")},
    "/v1/messages/count_tokens": [CountFields],
    "/v1/responses/input_tokens": [ResponsesFields],
    "/tokenize": [TokenizeFields, ChatFields],
    "/detokenize": [DetokenizeFields],
}
_TEXT, _OPTIONAL_TEXT = {"type": "string"}, {"type": ["string", "null"]}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def write_document(app: FastAPI, service: Service) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # of each HEAD, which has its GET's id and is left out below
        document = get_openapi(title="kvtide", version=__version__, routes=app.routes)
    models = dict.fromkeys(fields for options in _BODIES.values() for fields in options)
    references, definitions = models_json_schema(
        [(fields, "validation") for fields in models], ref_template="#/components/schemas/{model}"
    )
    schemas = definitions["$defs"]
    for fields in models:
        schemas[fields.__name__]["properties"]["model"] = _model_schema(service)
    # A word stands for the object that has it as its type.
    schemas["ToolChoiceFields"] = {"anyOf": [{"enum": ["auto", "none", "required"]}, schemas["ToolChoiceFields"]]}
    schemas["OpenAIError"] = _object(
        error=_object(message=_TEXT, type=_TEXT, param=_OPTIONAL_TEXT, code=_OPTIONAL_TEXT)
    )
    schemas["AnthropicError"] = _object(type={"const": "error"}, error=_object(type=_TEXT, message=_TEXT))
    for path, operations in document["paths"].items():
        error = {"$ref": f"#/components/schemas/{'Anthropic' if path.startswith('/v1/messages') else 'OpenAI'}Error"}
        operations.pop("head", None)
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error", **_json(error)}
            if path in _BODIES:
                options = [references[fields, "validation"] for fields in _BODIES[path]]
                operation["requestBody"] = {
                    "required": True,
                    **_json({"anyOf": options} if options[1:] else options[0]),
                }
            if path in _GENERATING:
                operation["responses"]["200"]["content"]["text/event-stream"] = {}
    document["components"] = {"schemas": schemas, "securitySchemes": _KEYS}
    if service.settings.num_tenants:
        document["security"] = [{name: []} for name in _KEYS]
    return document


def _model_schema(service: Service) -> dict[str, Any]:
    is_open = service.model_names != (service.settings.served_model_name or service.model_names)
    return {"type": "string", "examples" if is_open else "enum": service.model_names}


def _object(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _json(schema: object) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
