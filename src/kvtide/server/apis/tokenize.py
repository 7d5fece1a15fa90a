"""The tokenizer's routes, as vLLM has them."""

from typing import Any

import orjson
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvtide.server.apis.fields import Integer, Items
from kvtide.server.apis.openai.chat import ChatFields
from kvtide.server.http.body import Fields
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError


class TokenizeFields(Fields):
    """In place of `prompt`, it takes the fields of a chat."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeFields(Fields):
    model: str | None = None
    tokens: Items[Integer]


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        return Response(await service.read(http, _tokenize), media_type="application/json")

    @router.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        return Response(await service.read(http, _detokenize), media_type="application/json")

    @router.get("/tokenizer_info")
    async def describe_tokenizer() -> Response:
        tokenizer, config = service.runtime.tokenizer, service.runtime.engine.config
        return JSONResponse(
            {
                **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
                **tokenizer.named_tokens,
                "chat_template": tokenizer.template and tokenizer.template.source,
                "tool_call_format": tokenizer.template and service.intake.dialect.call_format.name,
                "model_max_length": service.context_length,
                "vocab_size": config.vocab_size,
            }
        )

    return router


def _tokenize(service: Service, body: dict[str, Any], _: str) -> bytes:
    fields = TokenizeFields.read(body)
    service.model_name(fields.model)
    if (fields.prompt is None) == (body.get("messages") is None):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    if fields.prompt is None:
        service.check_counts(body, "messages", "tools")
        chat = ChatFields.read(body | {"add_special_tokens": None}).chat()
        tokens = service.count(chat, "messages", bool(fields.add_special_tokens))
    else:
        tokens = service.count(fields.prompt, "prompt", fields.add_special_tokens is not False)
    pieces = [*map(service.runtime.tokenizer.piece, tokens)] if fields.return_token_strs else None
    context = service.context_length
    return orjson.dumps({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": pieces})


def _detokenize(service: Service, body: dict[str, Any], _: str) -> bytes:
    if isinstance(body.get("tokens"), list) and len(body["tokens"]) > service.max_countable:
        raise InvalidRequestError(f"tokens is limited to {service.max_countable:,}; send them in parts", "tokens")
    fields = DetokenizeFields.read(body)
    service.model_name(fields.model)
    size = service.runtime.engine.config.vocab_size
    if stray := [token for token in fields.tokens if not 0 <= token < size]:
        raise InvalidRequestError(f"tokens has the token id {stray[0]}; ids run from 0 to {size - 1}", "tokens")
    return orjson.dumps({"prompt": service.runtime.tokenizer.decode(fields.tokens, skip_special_tokens=False)})
