"""/v1/chat/completions"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from kvtide.engine.logprobs import Logprobs, TokenLogprobs
from kvtide.engine.request import Delta
from kvtide.runtime.intake import Turn
from kvtide.server.apis.fields import Integer, Items, Name, NoMedia, Schema, fields_renamed, or_text, thinking_variables
from kvtide.server.apis.openai.fields import ChoicesFields, Effort, ToolChoiceFields
from kvtide.server.apis.openai.wire import OpenAIWire, finite, token_label
from kvtide.server.bridge import Generation
from kvtide.server.http.body import Fields
from kvtide.server.reply import Job
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import Call, Chat, Tool, ToolChoice, assistant_message, tool_message
from kvtide.text.chat.parser import Piece, ReplyParser
from kvtide.text.tokenizer import Tokenizer


class TextPart(Fields):
    type: Annotated[Literal["text"], NoMedia]
    text: str


class CalledFunction(Fields):
    name: str
    arguments: str | Schema = ""  # some clients parse them


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[TextPart], or_text(TextPart)] = Field(default_factory=list)
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    function_call: object = None

    @field_validator("function_call")
    @classmethod
    def _refuse_old_form(cls, given: object) -> None:
        if given:
            raise ValueError("is not supported; send tool_calls")

    def for_template(self) -> dict[str, Any]:
        text = "\n".join(part.text for part in self.content)
        if self.role == "assistant":
            calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
            message = assistant_message(text, self.reasoning_content or self.reasoning, calls)
        elif self.role == "tool":
            message = tool_message(self.tool_call_id, text)
        else:
            message = {"role": "system" if self.role == "developer" else self.role, "content": text}
        return message if self.name is None else message | {"name": self.name}


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatFields(ChoicesFields):
    also_unsupported: ClassVar = {"echo": (False,), "add_special_tokens": (False,)}  # only completions have these

    messages: Items[ChatMessage]
    tools: Items[ChatTool] = Field(default_factory=list)
    tool_choice: ToolChoiceFields | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    max_completion_tokens: Integer | None = None
    max_tokens: Integer | None = None
    logprobs: bool = False
    top_logprobs: Integer = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt exclude each other; set one of them"
            raise InvalidRequestError(message, "continue_final_message")
        parallel, effort = self.parallel_tool_calls, self.reasoning_effort
        return Chat(
            [message.for_template() for message in self.messages],
            [Tool(**vars(tool.function)) for tool in self.tools],
            self.tool_choice.choice(parallel) if self.tool_choice else ToolChoice(parallel=parallel),
            thinking_variables(effort and effort != "none", self.chat_template_kwargs),
            self.add_generation_prompt is not False,
            self.continue_final_message,
        )


def translate(service: Service, body: dict[str, Any], tenant: str) -> Job:
    service.check_counts(body, "messages", "tools")
    fields = ChatFields.read(body)
    model = service.model_name(fields.model)
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    limit = "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"
    with fields_renamed(max_tokens=limit, logprobs="top_logprobs", prompt="messages"):
        logprobs = fields.top_logprobs if fields.logprobs else None
        options = fields.options(tenant, n=fields.n, max_tokens=getattr(fields, limit), logprobs=logprobs)
        turn = service.intake.turn(fields.chat(), options)
    return Job.of_turn(turn, _ChatWire(fields, model, service.runtime.tokenizer, turn), fields.stream)


class _ChatWire(OpenAIWire):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: ChatFields, model: str, tokenizer: Tokenizer, turn: Turn) -> None:
        super().__init__(fields, model)
        self._tokenizer = tokenizer
        self._turn = turn
        self._key = "delta" if fields.stream else "message"
        self._parsers: dict[int, ReplyParser] = {}
        self._num_calls = [0] * fields.n
        self._has_logprobs = fields.logprobs

    def events(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        # The openai SDK counts the logprobs of a sample's first chunk twice, so that chunk must hold none.
        if self._has_logprobs and (new := sorted(deltas.keys() - self._parsers.keys())):
            roles = {index: replace(deltas[index], text="", logprobs=Logprobs(0), finish_reason=None) for index in new}
            yield from super().events(roles, generation)
        yield from super().events(deltas, generation)

    def choice(self, index: int, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"content": ""}
        if index not in self._parsers:  # the role waits for the first token: sent earlier, it would fake that time
            self._parsers[index] = ReplyParser(self._turn.expected)
            message = {"role": "assistant", "content": ""}
        self._add(message, index, self._parsers[index].feed(delta.text, delta.finish_reason is not None))
        reason: str | None = delta.finish_reason
        if self._turn.expected.calls:
            if not message["content"] and (self._num_calls[index] or not reason):
                message["content"] = None
            if self._num_calls[index] and reason == "stop":
                reason = "tool_calls"
        logprobs = None if delta.logprobs is None else {"content": map(self._entry, delta.logprobs)}
        return {"index": index, self._key: message, "logprobs": logprobs, "finish_reason": reason}

    def _add(self, message: dict[str, Any], index: int, pieces: Sequence[Piece]) -> None:
        for kind, text in pieces:
            if kind == "text":
                message["content"] += text
            elif kind == "reasoning":
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            elif kind == "call":
                number = self._num_calls[index]
                self._num_calls[index] += 1
                call = {"id": self._turn.call_id(index, number), "type": "function"}
                place = {"index": number} if self._key == "delta" else {}
                message.setdefault("tool_calls", []).append(
                    {**place, **call, "function": {"name": text, "arguments": ""}}
                )
            else:
                going_on = {"index": self._num_calls[index] - 1, "function": {"arguments": ""}}
                message.setdefault("tool_calls", [going_on])[-1]["function"]["arguments"] += text

    def _entry(self, entry: TokenLogprobs) -> dict[str, Any]:
        return {**self._token(entry.token, entry.logprob), "top_logprobs": [self._token(*top) for top in entry.top]}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._tokenizer.token_bytes(token)
        return {"token": token_label(spelling), "logprob": finite(logprob), "bytes": list(spelling)}
