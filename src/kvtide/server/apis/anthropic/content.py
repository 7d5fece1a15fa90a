"""The blocks of a message. One of a type that is not known is read as JSON, since it stays in a history for good."""

import base64
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from kvtide.server.apis.anthropic.tools import MessagesTool
from kvtide.server.apis.fields import Items, NoMedia, Schema, or_text
from kvtide.server.apis.transcript import Transcript, as_text, by_type
from kvtide.server.http.body import Fields
from kvtide.text.chat.conversation import Call

_SEALED = "kvtide1:"


def seal(thought: str) -> str:
    """A thought that is not shown travels in its signature, so that the next prompt has it and hits the cache."""
    return _SEALED + base64.b64encode(thought.encode()).decode()


class ContentBlock(Fields):
    def text_in(self, transcript: Transcript) -> str | None:
        """What it adds to the text of its message. A block that is something else adds itself to the transcript."""
        return None


class TextBlock(ContentBlock):
    type: Annotated[Literal["text"], NoMedia]
    text: str

    def text_in(self, transcript: Transcript) -> str:
        return self.text


class OtherBlock(ContentBlock):
    model_config = ConfigDict(extra="allow")

    type: Annotated[str, NoMedia]

    def text_in(self, transcript: Transcript) -> str:
        return as_text(self.model_dump())


class UnreadBlock(ContentBlock):
    """It tells only Anthropic's side something."""

    type: Literal["redacted_thinking", "fallback", "mcp_tool_listing"]


class ThinkingBlock(ContentBlock):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""

    def text_in(self, transcript: Transcript) -> None:
        thought = self.thinking
        if self.signature.startswith(_SEALED):
            with suppress(ValueError):
                thought = base64.b64decode(self.signature.removeprefix(_SEALED)).decode()
        transcript.reply(thought=thought)


class ToolUseBlock(ContentBlock):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Schema = Field(default_factory=dict)

    def text_in(self, transcript: Transcript) -> None:
        transcript.reply(call=Call(self.id, self.name, self.input))


class ToolReferenceBlock(ContentBlock):
    type: Literal["tool_reference"]
    tool_name: str

    def text_in(self, transcript: Transcript) -> str:
        return transcript.load([self.tool_name]) or self.tool_name


class ChangedTool(Fields):
    name: str = ""
    definition: MessagesTool | None = None


class ToolChangeBlock(ContentBlock):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    def text_in(self, transcript: Transcript) -> str | None:
        if self.type == "tool_removal":
            return transcript.withdraw([self.tool.name]) or None
        return transcript.load(self.tool.definition.for_model() if self.tool.definition else [self.tool.name]) or None


class CompactionBlock(ContentBlock):
    type: Literal["compaction"]
    content: str = ""  # none if the compaction failed
    tool_changes: Items[ToolChangeBlock] = Field(default_factory=list)

    def text_in(self, transcript: Transcript) -> None:
        if self.content:
            transcript.restart()
            notes = [change.text_in(transcript) for change in self.tool_changes]
            transcript.say("user", "\n".join(filter(None, ["The conversation so far:", self.content, *notes])))


_INNER: dict[str | None, type[ContentBlock]] = {None: TextBlock, "text": TextBlock}
Inner = Annotated[ContentBlock, by_type(lambda kind: _INNER.get(kind, OtherBlock), TextBlock | OtherBlock)]
InnerBlocks = Annotated[Items[Inner], or_text(TextBlock | OtherBlock)]


class DocumentSource(Fields):
    data: str = ""
    content: InnerBlocks = Field(default_factory=list)


class DocumentBlock(ContentBlock):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_files(cls, given: Any) -> object:
        source = given.get("source")
        if not (isinstance(source, dict) and source.get("type") in ("text", "content")):
            OtherBlock.model_validate(given)  # which refuses it as it does all media
        return given

    def text_in(self, transcript: Transcript) -> str:
        parts = [self.title, self.context, self.source.data, joined(self.source.content, transcript)]
        return "\n".join(filter(None, parts))


class SearchResultBlock(ContentBlock):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: InnerBlocks = Field(default_factory=list)

    def text_in(self, transcript: Transcript) -> str:
        return "\n".join(filter(None, [self.title, self.source, joined(self.content, transcript)]))


class ToolResultBlock(ContentBlock):
    type: str  # a hosted tool's result has a type of its own
    tool_use_id: str
    content: InnerBlocks = Field(default_factory=list)
    is_error: bool = False
    status: str = "completed"

    @field_validator("content", mode="before")
    @classmethod
    def _list_one_block(cls, given: object) -> object:
        return [given] if isinstance(given, dict) else given

    def text_in(self, transcript: Transcript) -> None:
        state = "Error: " if self.is_error or self.status == "failed" else "Running: " * (self.status == "running")
        transcript.result(self.tool_use_id, state + joined(self.content, transcript))


_INNER |= {"document": DocumentBlock, "search_result": SearchResultBlock, "tool_reference": ToolReferenceBlock}
_OUTER: dict[str | None, type[ContentBlock]] = {
    **_INNER,
    **dict.fromkeys(("redacted_thinking", "fallback", "mcp_tool_listing"), UnreadBlock),
    **dict.fromkeys(("tool_use", "server_tool_use", "mcp_tool_use"), ToolUseBlock),
    **dict.fromkeys(("tool_addition", "tool_removal"), ToolChangeBlock),
    "thinking": ThinkingBlock,
    "compaction": CompactionBlock,
}


def _class_of(kind: str | None) -> type[ContentBlock]:
    return ToolResultBlock if kind and kind.endswith("tool_result") else _OUTER.get(kind, OtherBlock)


_Documented = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | OtherBlock
Blocks = Annotated[Items[Annotated[ContentBlock, by_type(_class_of, _Documented)]], or_text(_Documented)]


def joined(blocks: list[ContentBlock], transcript: Transcript) -> str:
    return "\n".join(text for block in blocks if (text := block.text_in(transcript)) is not None)
