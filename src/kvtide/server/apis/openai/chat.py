"""/v1/chat/completions"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from kvtide.engine.logprobs import Logprobs, TokenLogprobs
from kvtide.engine.request import Delta
from kvtide.runtime.intake import Turn
from kvtide.server.apis.fields import (
    Integer,
    Items,
    Name,
    NoMedia,
    Schema,
    TurnFields,
    fields_renamed,
    or_text,
)
from kvtide.server.apis.history import left_out
from kvtide.server.apis.openai.custom import custom_call, custom_input, custom_tool
from kvtide.server.apis.openai.fields import ChoicesFields, ToolChoiceFields
from kvtide.server.apis.openai.wire import OpenAIWire, finite, token_label
from kvtide.server.bridge import Generation
from kvtide.server.http.body import Fields
from kvtide.server.reply import Job
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import Call, Chat, Tool, ToolChoice, assistant_message, tool_message
from kvtide.text.chat.parser import Piece
from kvtide.text.tokenizer import Tokenizer


class TextPart(Fields):
    type: Annotated[Literal["text"], NoMedia]
    text: str


class CalledFunction(Fields):
    name: str
    arguments: str | Schema = ""  # some clients parse them


class CalledCustom(Fields):
    name: str
    input: str = ""


class _FunctionOrCustom(Fields):
    """It needs the one of these two fields that its type names."""

    type: str = "function"

    @field_validator("function", "custom", check_fields=False)
    @classmethod
    def _keep_named(cls, given: object, info: ValidationInfo) -> object:
        if (info.data.get("type") == "custom") != (info.field_name == "custom"):
            return None
        if given is None:
            raise ValueError("is required")
        return given


class ToolCall(_FunctionOrCustom):
    id: str = ""
    function: CalledFunction | None = Field(None, validate_default=True)
    custom: CalledCustom | None = Field(None, validate_default=True)

    def call(self) -> Call:
        if self.custom:
            return custom_call(self.id, self.custom.name, self.custom.input)
        assert self.function
        return Call(self.id, self.function.name, self.function.arguments)


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Items[TextPart], or_text(TextPart)] = Field(default_factory=list)
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    function_call: CalledFunction | None = None  # the earlier form of a call; its result has the role function
    refusal: str = ""
    audio: object = None

    def for_template(self) -> dict[str, Any]:
        text = "\n".join(part.text for part in self.content)
        if self.role == "assistant":
            calls = [call.call() for call in self.tool_calls]
            if called := self.function_call:
                calls.append(Call(called.name, called.name, called.arguments))
            text = text or self.refusal or (left_out("audio") if self.audio else "")
            message = assistant_message(text, self.reasoning_content or self.reasoning, calls)
        elif self.role in ("tool", "function"):
            message = tool_message((self.name or "") if self.role == "function" else self.tool_call_id, text)
        else:
            message = {"role": "system" if self.role == "developer" else self.role, "content": text}
        return message if self.name is None else message | {"name": self.name}


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class InputGrammar(Fields):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None


class Custom(Fields):
    name: Name
    description: str | None = None
    format: InputFormat = Field(default_factory=InputFormat)


class ChatTool(_FunctionOrCustom):
    type: Literal["function", "custom"] = "function"
    function: Function | None = Field(None, validate_default=True)
    custom: Custom | None = Field(None, validate_default=True)

    def tool(self) -> Tool:
        if custom := self.custom:
            grammar = vars(custom.format.grammar) if custom.format.grammar else {}
            return custom_tool(custom.name, custom.description, **grammar)
        return Tool(**vars(self.function))


class ChatFields(ChoicesFields, TurnFields):
    limit_field: ClassVar = "max_completion_tokens"

    messages: Items[ChatMessage]
    tools: Items[ChatTool] = Field(default_factory=list)
    tool_choice: ToolChoiceFields | None = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Integer = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt exclude each other; set one of them"
            raise InvalidRequestError(message, "continue_final_message")
        parallel = self.parallel_tool_calls
        return Chat(
            [message.for_template() for message in self.messages],
            [tool.tool() for tool in self.tools],
            self.tool_choice.choice(parallel) if self.tool_choice else ToolChoice(parallel=parallel),
            self.variables(self.effort),
            self.add_generation_prompt is not False,
            self.continue_final_message,
        )


def translate(service: Service, body: dict[str, Any], tenant: str) -> Job:
    service.check_counts(body, "messages", "tools")
    fields = ChatFields.read(body)
    model = service.model_name(fields.model)
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    with fields_renamed(logprobs="top_logprobs", prompt="messages"):
        options = fields.options(
            service,
            tenant,
            n=fields.n,
            logprobs=fields.top_logprobs if fields.logprobs else None,
            logprob_token_ids=fields.asked_tokens(fields.logprobs),
        )
        # A stream names a call before its arguments come. Otherwise, one that proves malformed can be given as text.
        turn = service.intake.turn(fields.chat(), options, checked=not fields.stream)
    return Job.of_turn(turn, _ChatWire(fields, model, service.runtime.tokenizer, turn), fields.stream)


class _ChatWire(OpenAIWire):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    counts_reasoning = True

    def __init__(self, fields: ChatFields, model: str, tokenizer: Tokenizer, turn: Turn) -> None:
        super().__init__(fields, model)
        self._tokenizer = tokenizer
        self._turn = turn
        self._key = "delta" if fields.stream else "message"
        self._begun: set[int] = set()
        self._custom_names = {tool.custom.name for tool in fields.tools if tool.custom}
        self._custom_calls: dict[int, list[str]] = {}  # by sample: the name and the arguments so far
        self._num_calls = [0] * fields.n
        self._has_logprobs = fields.logprobs

    def events(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        # The openai SDK counts the logprobs of a sample's first chunk twice, so that chunk must hold none.
        if self._has_logprobs and (new := sorted(deltas.keys() - self._begun)):
            roles = {at: replace(deltas[at], pieces=[], logprobs=Logprobs(0), finish_reason=None) for at in new}
            yield from super().events(roles, generation)
        yield from super().events(deltas, generation)

    def choice(self, index: int, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"content": ""}
        if index not in self._begun:  # the role waits for the first token: sent earlier, it would fake that time
            self._begun.add(index)
            message = {"role": "assistant", "content": ""}
        self._add(message, index, delta.pieces)
        if delta.finish_reason:
            self._end_custom_call(message, index)
        reason: str | None = delta.finish_reason
        if self._turn.expected.calls:
            if not message["content"] and (self._num_calls[index] or not reason):
                message["content"] = None
            if self._num_calls[index] and reason == "stop":
                reason = "tool_calls"
        logprobs = None if delta.logprobs is None else {"content": map(self._entry, delta.logprobs)}
        return {
            "index": index,
            self._key: message,
            "logprobs": logprobs,
            "finish_reason": reason,
            "stop_reason": delta.stop_reason,
        }

    def _add(self, message: dict[str, Any], index: int, pieces: Sequence[Piece]) -> None:
        for kind, text in pieces:
            if kind != "arguments":
                self._end_custom_call(message, index)
            if kind == "text":
                message["content"] += text
            elif kind == "reasoning":  # clients know it by one name or the other
                message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + text
            elif index in self._custom_calls or (kind == "call" and text in self._custom_names):
                self._custom_calls.setdefault(index, []).append(text)
            elif kind == "call":
                self._add_call(message, index, "function", {"name": text, "arguments": ""})
            else:
                going_on = {"index": self._num_calls[index] - 1, "function": {"arguments": ""}}
                message.setdefault("tool_calls", [going_on])[-1]["function"]["arguments"] += text

    def _end_custom_call(self, message: dict[str, Any], index: int) -> None:
        """Its input lies within the arguments, and so is known only once those are whole."""
        if parts := self._custom_calls.pop(index, None):
            self._add_call(message, index, "custom", {"name": parts[0], "input": custom_input("".join(parts[1:]))})

    def _add_call(self, message: dict[str, Any], index: int, kind: str, called: dict[str, str]) -> None:
        number = self._num_calls[index]
        self._num_calls[index] += 1
        place = {"index": number} if self._key == "delta" else {}
        call = {**place, "id": self._turn.call_id(index, number), "type": kind, kind: called}
        message.setdefault("tool_calls", []).append(call)

    def _entry(self, entry: TokenLogprobs) -> dict[str, Any]:
        return {**self._token(entry.token, entry.logprob), "top_logprobs": [self._token(*top) for top in entry.top]}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._tokenizer.token_bytes(token)
        return {"token": token_label(spelling), "logprob": finite(logprob), "bytes": list(spelling)}
