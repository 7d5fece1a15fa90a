"""A Responses request, and the conversation that it stands for."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from kvtide.server.apis.fields import (
    Integer,
    Items,
    Name,
    NoMedia,
    Schema,
    TurnFields,
    or_text,
    require,
)
from kvtide.server.apis.openai.fields import Effort, ResponseFormat, ToolChoiceFields
from kvtide.server.http.body import Fields
from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import Call, Chat, Tool, ToolChoice, assistant_message, tool_message
from kvtide.text.template import Message

_STATE = ("previous_response_id", "conversation", "prompt")
_STATELESS = "is not supported: this server stores no responses, so send the whole conversation in input"
_TEXT_ARGUMENT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NEEDS = {
    "message": ["role", "content"],
    "function_call": ["call_id", "name"],
    "custom_tool_call": ["call_id", "name"],
    "function_call_output": ["call_id", "output"],
    "custom_tool_call_output": ["call_id", "output"],
    "reasoning": [],
}


class ContentPart(Fields):
    type: Annotated[Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"], NoMedia]
    text: str


Content = Annotated[Items[ContentPart], or_text(ContentPart)]


class InputItem(Fields):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    input: str = ""
    output: Content = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _strip_hosted_call(cls, given: object) -> object:
        """What a hosted tool did for another model, earlier in this conversation."""
        kind = given.get("type") if isinstance(given, dict) else None
        return {"type": "reasoning"} if kind in ("web_search_call", "file_search_call") else given

    @field_validator("type")
    @classmethod
    def _check_type(cls, given: str) -> str:
        if given not in _NEEDS:
            raise ValueError(_STATELESS if given == "item_reference" else f"must be one of {', '.join(_NEEDS)}")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self, *_NEEDS[self.type])
        return self

    @property
    def is_assistants(self) -> bool:
        return self.role == "assistant" if self.type == "message" else not self.type.endswith("_output")

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content or self.output)

    def call(self) -> Call:
        arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
        return Call(self.call_id, _qualified(self.namespace, self.name), arguments)


class ResponsesFunction(Fields):
    """One that is neither a function nor custom runs on OpenAI's side, and is left out: agents send those unasked."""

    type: str
    name: Name = ""
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self, *(["name"] if self.type in ("function", "custom", "namespace") else []))
        return self


class ResponsesTool(ResponsesFunction):
    tools: Items[ResponsesFunction] = Field(default_factory=list)  # of a namespace


class TextOptions(Fields):
    format: ResponseFormat | None = None


class Reasoning(Fields):
    effort: Effort | None = None


class ResponsesFields(TurnFields):
    history_field: ClassVar = "input"
    also_unsupported: ClassVar = {"n": (1,), "background": (False,), "top_logprobs": (0,), "response_format": ()}

    input: Items[InputItem] = Field(min_length=1)
    instructions: str | None = None
    tools: Items[ResponsesTool] = Field(default_factory=list)
    tool_choice: ToolChoiceFields | None = None
    parallel_tool_calls: bool = True
    max_output_tokens: Integer | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    metadata: dict[str, Any] = Field(default_factory=dict)

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _as_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        for name in _STATE:
            if body.get(name) is not None:
                raise InvalidRequestError(f"{name} {_STATELESS}", name, "unsupported_parameter")
        return super().read(body)

    def structures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from super().structures()
        if self.text.format:
            yield from self.text.format.structures("text.format")

    def functions(self) -> Iterator[tuple[str, str, ResponsesFunction]]:
        """Each tool that the client runs, after the name under which the model knows it and its namespace."""
        for tool in self.tools:
            namespace = tool.name if tool.type == "namespace" else ""
            for function in tool.tools if namespace else [tool]:
                if function.type in ("function", "custom"):
                    yield _qualified(namespace, function.name), namespace, function

    def chat(self) -> Chat:
        parallel, effort = self.parallel_tool_calls, self.reasoning.effort
        tools = [
            Tool(name, tool.description, _TEXT_ARGUMENT if tool.type == "custom" else tool.parameters, tool.strict)
            for name, _, tool in self.functions()
        ]
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Chat(
            [*system, *_messages(self.input)],
            tools,
            self.tool_choice.choice(parallel) if self.tool_choice else ToolChoice(parallel=parallel),
            self.variables(effort=effort),
        )


def _messages(items: Sequence[InputItem]) -> Iterator[Message]:
    """A reply's reasoning, text and calls are separate items here, and one message in a template."""
    for is_assistants, run in groupby(items, lambda item: item.is_assistants):
        parts = list(run)
        if is_assistants:
            text = "\n".join(part.text for part in parts if part.type == "message")
            reasoning = "".join(part.text for part in parts if part.type == "reasoning")
            calls = [part.call() for part in parts if part.type.endswith("_call")]
            if any(part.type != "reasoning" for part in parts):
                yield assistant_message(text, reasoning, calls)
            continue
        for part in parts:
            role = "system" if part.role == "developer" else part.role
            yield (
                {"role": role, "content": part.text}
                if part.type == "message"
                else tool_message(part.call_id, part.text)
            )


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
