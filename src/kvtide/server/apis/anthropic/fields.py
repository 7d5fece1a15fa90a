"""A Messages request, and the conversation that it stands for."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kvtide.server.apis.anthropic.content import Blocks, TextBlock, ThinkingBlock, ToolResultBlock, ToolUseBlock
from kvtide.server.apis.anthropic.tools import MessagesTool, MessagesToolChoice, declared
from kvtide.server.apis.fields import Integer, Items, Schema, TurnFields, or_text
from kvtide.server.apis.openai.fields import Effort
from kvtide.server.apis.transcript import Transcript
from kvtide.server.http.body import Fields
from kvtide.text.chat.conversation import Chat

_ROLES = {"tool_use": "assistant", "tool_result": "user"}


class TurnConfig(Fields):
    effort: Effort | None = None


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"  # these two are a system message's
    output_config: TurnConfig | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "content" not in self.model_fields_set and not self.output_config:
            raise ValueError("must have content")
        for block in self.content:
            if isinstance(block, ToolUseBlock | ToolResultBlock) and self.role != _ROLES.get(block.type, self.role):
                raise ValueError(f"must have the role {_ROLES[block.type]}, since it has a {block.type} block")
        return self

    def add_to(self, transcript: Transcript) -> None:
        if self.role == "assistant":  # a hosted tool's result may come between two parts of it
            for block in self.content:
                if (text := block.text_in(transcript)) is not None:
                    transcript.reply(text)
            return
        blocks = [block for block in self.content if not isinstance(block, ThinkingBlock)]
        texts = [text for block in blocks if (text := block.text_in(transcript)) is not None]
        if texts or (self.role == "user" and not blocks):
            transcript.say(self.role, "\n".join(texts))


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Integer | None = None
    display: str = "summarized"


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


class CountFields(TurnFields):
    also_unsupported: ClassVar = {
        **dict.fromkeys(("container", "response_format", "thread"), ()),
        "n": (1,),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    }

    messages: Items[InputMessage] = Field(min_length=1)
    system: Annotated[Items[TextBlock], or_text(TextBlock)] = Field(default_factory=list)
    tools: Items[MessagesTool] = Field(default_factory=list)
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    def chat(self, defaults: Mapping[str, Any]) -> Chat:
        """`defaults` are the server's variables for the template."""
        transcript, effort = Transcript(declared(self.tools)), self.output_config.effort
        if system := "\n".join(block.text for block in self.system):
            transcript.say("system", system)
        last_question = max((at for at, message in enumerate(self.messages) if message.role == "user"), default=0)
        for at, message in enumerate(self.messages):
            if message.clear_at == "never" or at > last_question:
                message.add_to(transcript)
            effort = (message.output_config and message.output_config.effort) or effort
        is_left_to_server = "thinking" not in self.model_fields_set and "enable_thinking" in defaults
        is_wanted = defaults["enable_thinking"] if is_left_to_server else self.thinking.type != "disabled"
        chat = transcript.chat(self.tool_choice.choice(), self.variables(is_wanted, effort))
        last = chat.messages[-1] if chat.messages else {}
        return replace(chat, continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last)


class MessagesFields(CountFields):
    also_unsupported: ClassVar = CountFields.also_unsupported | {"compaction": ()}

    max_tokens: Integer
    stop_sequences: Items[str] = Field(default_factory=list)
    output_format: OutputFormat | None = None  # its earlier place

    def structures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from super().structures()
        for field, given in (
            ("output_config.format", self.output_config.format),
            ("output_format", self.output_format),
        ):
            if given:
                yield field, {"json": given.schema_}
