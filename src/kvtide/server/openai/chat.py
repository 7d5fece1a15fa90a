"""/v1/chat/completions"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import FailFast, Field, field_validator

from kvtide.engine.request import Delta, TokenLogprobs
from kvtide.errors import InvalidRequestError
from kvtide.server.body import Fields
from kvtide.server.bridge import Generation
from kvtide.server.openai.fields import Integer, SamplingFields, unsupported
from kvtide.server.openai.wire import OpenAIWire, finite, token_label
from kvtide.server.reply import Job
from kvtide.server.service import Service
from kvtide.text.tokenizer import Tokenizer


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], FailFast()] = Field(default_factory=list)
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: object = None
    function_call: object = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, given: object) -> object:
        if not isinstance(given, str | list):
            raise ValueError("must be a string or a list of text parts")
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    @field_validator("tool_calls", "function_call")
    @classmethod
    def _refuse_calls(cls, given: object) -> None:
        if given:
            raise ValueError("is not supported; leave it out")

    def for_template(self) -> dict[str, str]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
            **self.model_dump(include={"name", "reasoning_content"}, exclude_none=True),
        }


class ChatFields(SamplingFields):
    messages: Annotated[list[Message], FailFast()]
    max_completion_tokens: Integer | None = None
    max_tokens: Integer | None = None
    logprobs: bool = False
    top_logprobs: Integer = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


def translate(service: Service, body: dict[str, Any], tenant: str) -> Job:
    context_length = service.runtime.engine.config.max_model_len
    if isinstance(body.get("messages"), list) and len(body["messages"]) > context_length:  # before each is checked
        raise InvalidRequestError(
            f"This model's maximum context length is {context_length} tokens, but there are "
            f"{len(body['messages']):,} messages. Send fewer.",
            "messages",
            "context_length_exceeded",
        )
    fields = ChatFields.read(body)
    model = service.model_name(fields.model)
    for name in ("echo", "add_special_tokens"):  # only completions have these
        if body.get(name):
            raise unsupported(name)
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    if fields.continue_final_message and fields.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt exclude each other; set one of them"
        raise InvalidRequestError(message, "continue_final_message")
    limit = "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"
    tokenizer = service.runtime.tokenizer
    with _fields_renamed(max_tokens=limit, logprobs="top_logprobs", prompt="messages"):
        params = fields.sampling_params(
            max_tokens=getattr(fields, limit), logprobs=fields.top_logprobs if fields.logprobs else None
        )
        prompt = tokenizer.encode_chat(
            [message.for_template() for message in fields.messages],
            add_generation_prompt=fields.add_generation_prompt is not False,
            continue_final_message=fields.continue_final_message,
            template_kwargs=fields.chat_template_kwargs,
            context_length=context_length,
        )
        request = fields.engine_request(service, prompt, params, tenant, continues_prompt=fields.continue_final_message)
    return Job([request], _ChatWire(fields, model, tokenizer), fields.stream)


@contextmanager
def _fields_renamed(**names: str) -> Iterator[None]:
    """Has the engine's errors name each field as a chat request spells it."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field not in names:
            raise
        message, name = str(error), names[error.field]
        if message.startswith(error.field):
            message = name + message.removeprefix(error.field)
        raise InvalidRequestError(message, name, error.code) from error


class _ChatWire(OpenAIWire):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: ChatFields, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(fields, model)
        self._tokenizer = tokenizer
        self._key = "delta" if fields.stream else "message"
        self._begun: set[int] = set()
        self._has_logprobs = fields.logprobs

    def events(self, deltas: dict[int, Delta], generation: Generation) -> bytes:
        # The openai SDK counts the logprobs of a sample's first chunk twice, so that chunk must hold none.
        if self._has_logprobs and (new := sorted(deltas.keys() - self._begun)):
            roles = {index: replace(deltas[index], text="", logprobs=[], finish_reason=None) for index in new}
            return super().events(roles, generation) + super().events(deltas, generation)
        return super().events(deltas, generation)

    def choice(self, index: int, delta: Delta) -> dict[str, Any]:
        if index in self._begun:
            message = {"content": delta.text}
        else:  # the role waits for the first token: sent earlier, it would fake the time to first token
            self._begun.add(index)
            message = {"role": "assistant", "content": delta.text}
        logprobs = None if delta.logprobs is None else {"content": [self._entry(entry) for entry in delta.logprobs]}
        return {"index": index, self._key: message, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _entry(self, entry: TokenLogprobs) -> dict[str, Any]:
        return {**self._token(entry.token, entry.logprob), "top_logprobs": [self._token(*top) for top in entry.top]}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._tokenizer.token_bytes(token)
        return {"token": token_label(spelling), "logprob": finite(logprob), "bytes": list(spelling)}
