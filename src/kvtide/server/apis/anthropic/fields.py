"""A Messages request, and the conversation that it stands for."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kvtide.server.apis.anthropic.content import Blocks, TextBlock, ThinkingBlock, ToolResultBlock, ToolUseBlock
from kvtide.server.apis.anthropic.tools import MessagesTool, MessagesToolChoice, declared
from kvtide.server.apis.fields import EffortFields, Integer, Items, OutputFormat, TurnFields, or_text
from kvtide.server.apis.transcript import Transcript
from kvtide.server.http.body import Fields
from kvtide.text.chat.conversation import Chat

_ROLES = {"tool_use": "assistant", "tool_result": "user"}


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"  # these two are a system message's
    output_config: EffortFields | None = None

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


class CountFields(TurnFields):
    passed_over: ClassVar = frozenset({"compaction", "stop_sequences", "output_format"})  # they change no count

    messages: Items[InputMessage] = Field(min_length=1)
    system: Annotated[Items[TextBlock], or_text(TextBlock)] = Field(default_factory=list)
    tools: Items[MessagesTool] = Field(default_factory=list)
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)

    def chat(self, defaults: Mapping[str, Any]) -> Chat:
        """`defaults` are the server's variables for the template."""
        transcript, effort = Transcript(declared(self.tools)), self.effort
        if system := "\n".join(block.text for block in self.system):
            transcript.say("system", system)
        last_question = max((at for at, message in enumerate(self.messages) if message.role == "user"), default=0)
        for at, message in enumerate(self.messages):
            if message.clear_at == "never" or at > last_question:
                message.add_to(transcript)
            effort = (message.output_config and message.output_config.effort) or effort
        # At Anthropic, output_config.effort does not turn thinking on. The other APIs' efforts do.
        otherwise = None if self.reasoning_effort or self.reasoning.effort else defaults.get("enable_thinking", False)
        chat = transcript.chat(self.tool_choice.choice(), self.variables(effort, otherwise))
        last = chat.messages[-1] if chat.messages else {}
        return replace(chat, continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last)


class MessagesFields(CountFields):
    passed_over: ClassVar = frozenset()

    max_tokens: Integer
    stop_sequences: Items[str] = Field(default_factory=list)
    output_format: OutputFormat | None = None  # its earlier place

    def structures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from super().structures()
        if self.output_format:
            yield "output_format", {"json": self.output_format.schema_}
