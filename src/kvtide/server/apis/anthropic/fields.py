"""A Messages request, and the conversation that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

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
from kvtide.server.http.body import Fields
from kvtide.text.chat.conversation import Call, Chat, Tool, ToolChoice, assistant_message, tool_message
from kvtide.text.template import Message

_NEEDS = {"text": ["text"], "tool_use": ["id", "name"], "tool_result": ["tool_use_id"], "thinking": ["thinking"]}


class TextBlock(Fields):
    type: Annotated[Literal["text"], NoMedia]
    text: str


class ResultBlock(Fields):
    type: Annotated[Literal["text", "tool_reference"], NoMedia]
    text: str = ""
    tool_name: str = ""


class ContentBlock(Fields):
    type: Annotated[Literal["text", "tool_use", "tool_result", "thinking", "redacted_thinking"], NoMedia]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Schema = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[Items[ResultBlock], or_text(ResultBlock)] = Field(default_factory=list)
    is_error: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self, *_NEEDS.get(self.type, ()))
        return self

    def result(self) -> Message:
        text = "\n".join(part.text or part.tool_name for part in self.content)
        return tool_message(self.tool_use_id, f"Error: {text}" if self.is_error else text)


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[ContentBlock], or_text(ContentBlock)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for kind, role in (("tool_use", "assistant"), ("tool_result", "user")):
            if self.role != role and self._blocks(kind):
                raise ValueError(f"must have the role {role}, since it has a {kind} block")
        return self

    def for_template(self) -> Iterator[Message]:
        texts = [block.text for block in self._blocks("text")]
        if self.role == "assistant":
            calls = [Call(block.id, block.name, block.input) for block in self._blocks("tool_use")]
            yield assistant_message("\n".join(texts), "".join(block.thinking for block in self.content), calls)
            return
        results = self._blocks("tool_result")
        yield from (block.result() for block in results)
        if texts or not results:
            yield {"role": self.role, "content": "\n".join(texts)}

    def _blocks(self, kind: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type == kind]


class MessagesTool(Fields):
    """One of another type is Anthropic's own, and is left out: agents send those along unasked."""

    type: str = "custom"
    name: Name = ""
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self, *(["name"] if self.type == "custom" else []))
        return self


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None


class CountFields(TurnFields):
    also_unsupported: ClassVar = {"n": (1,), "mcp_servers": ([],), "container": (), "response_format": ()}

    messages: Items[InputMessage] = Field(min_length=1)
    system: Annotated[Items[TextBlock], or_text(TextBlock)] = Field(default_factory=list)
    tools: Items[MessagesTool] = Field(default_factory=list)
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)

    def chat(self) -> Chat:
        system = "\n".join(block.text for block in self.system)
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        messages += [part for message in self.messages for part in message.for_template()]
        tools = [tool for tool in self.tools if tool.type == "custom"]
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Chat(
            messages,
            [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools],
            self.tool_choice.choice(),
            self.variables(self.thinking.type != "disabled"),
            continue_final_message=is_prefilled,
        )


class MessagesFields(CountFields):
    max_tokens: Integer
    stop_sequences: Items[str] = Field(default_factory=list)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # its earlier place

    def structures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from super().structures()
        for field, given in (
            ("output_config.format", self.output_config.format),
            ("output_format", self.output_format),
        ):
            if given:
                yield field, {"json": given.schema_}
