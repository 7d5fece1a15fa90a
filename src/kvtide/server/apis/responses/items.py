"""The items of a Responses input. One of a type that is not known is read as JSON: it stays in a history for good."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from kvtide.server.apis.fields import Effort, EffortFields, Items, NoMedia, Schema, or_text, require
from kvtide.server.apis.history import left_out
from kvtide.server.apis.openai.custom import custom_call
from kvtide.server.apis.openai.fields import ResponseFormat
from kvtide.server.apis.responses.tools import BUILT_INS, Offer, PastTool, offers, qualified
from kvtide.server.apis.transcript import Transcript, as_text, by_type, readable
from kvtide.server.http.body import Fields
from kvtide.text.chat.conversation import Call, Tool

_CIPHERTEXT = "gAAAAA"  # how OpenAI's begins
_RESULTS = "output", "outputs", "result", "results", "error"


class Conversation:
    """What the items so far come to."""

    def __init__(self, declared: Iterable[Offer], effort: Effort | None, form: ResponseFormat | None) -> None:
        self.effort = effort
        self.format = form
        self.offers: dict[str, Offer] = {}  # by the name that the model knows
        self.namespaces: dict[str, list[str]] = {}
        self.transcript = Transcript(self.register(declared))

    def register(self, given: Iterable[Offer]) -> Iterator[Tool]:
        for offer in given:
            if offer.tool.name not in self.offers:
                self.namespaces.setdefault(offer.namespace, []).append(offer.tool.name)
            self.offers[offer.tool.name] = offer
            yield offer.tool

    def note(self, *texts: str) -> None:
        if any(texts):
            self.transcript.say("system", "\n".join(filter(None, texts)))


class ContentPart(Fields):
    model_config = ConfigDict(extra="allow")

    type: Annotated[str, NoMedia]
    text: str | None = None
    encrypted_content: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self, *(["text"] if self.type.endswith("text") else []))
        return self

    @property
    def words(self) -> str:
        if self.encrypted_content is not None:  # Codex passes on under this name what a model wrote to another agent
            is_sealed = self.encrypted_content.startswith(_CIPHERTEXT)
            return left_out("encrypted content") if is_sealed else self.encrypted_content
        return as_text(self.model_dump()) if self.text is None else self.text


Content = Annotated[Items[ContentPart], or_text(ContentPart)]


def _joined(content: list[ContentPart]) -> str:
    return "\n".join(part.words for part in content)


class Item(Fields):
    def add_to(self, conversation: Conversation) -> None:
        raise NotImplementedError


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, conversation: Conversation) -> None:
        if self.role == "assistant":
            conversation.transcript.reply(_joined(self.content))
        else:
            conversation.transcript.say("user" if self.role == "user" else "system", _joined(self.content))


class AgentMessageItem(Item):
    """Codex's agents write these to each other."""

    type: Literal["agent_message"]
    author: str = "another agent"
    content: Content

    def add_to(self, conversation: Conversation) -> None:
        conversation.transcript.say("user", f"From {self.author}:\n{_joined(self.content)}")


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Content = Field(default_factory=list)

    def add_to(self, conversation: Conversation) -> None:
        conversation.transcript.reply(thought=_joined(self.content))


class CallItem(Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""

    def add_to(self, conversation: Conversation) -> None:
        name, is_custom = qualified(self.namespace, self.name), self.type == "custom_tool_call"
        call = custom_call(self.call_id, name, self.input) if is_custom else Call(self.call_id, name, self.arguments)
        conversation.transcript.reply(call=call)


class OutputItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    name: str = ""  # these two say whose it is, if no call asked for it
    namespace: str = ""
    output: Content

    def add_to(self, conversation: Conversation) -> None:
        source = "" if self.call_id or not self.name else f"{qualified(self.namespace, self.name)}: "
        conversation.transcript.result(self.call_id, source + _joined(self.output))


class ToolsItem(Item):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    tools: Items[PastTool]

    def add_to(self, conversation: Conversation) -> None:
        told = conversation.transcript.load(conversation.register(offers(self.tools)))
        if self.type == "additional_tools":
            conversation.note(told)
        else:
            conversation.transcript.result(self.call_id, told or "No new function was found.")


class NamedTool(Fields):
    type: str
    name: str = ""
    namespace: str = ""

    def names_in(self, conversation: Conversation) -> list[str]:
        if self.type == "namespace":
            return conversation.namespaces.get(self.name, [])
        return [qualified(self.namespace, self.name or self.type)]


class ToolEntry(Fields):
    definition: PastTool | None = None
    reference: NamedTool | None = None

    def tools_in(self, conversation: Conversation) -> Iterator[Tool | str]:
        yield from conversation.register(offers([self.definition] if self.definition else []))
        yield from self.reference.names_in(conversation) if self.reference else ()


class ToolUpdate(Fields):
    replace: Items[ToolEntry] | None = None
    add: Items[ToolEntry] = Field(default_factory=list)
    remove: Items[NamedTool] = Field(default_factory=list)


class TextOptions(Fields):
    format: ResponseFormat | None = None


class ConfigurationItem(Item):
    type: Literal["configuration_update"]
    reasoning: EffortFields = Field(default_factory=EffortFields)
    text: TextOptions = Field(default_factory=TextOptions)
    tools: ToolUpdate = Field(default_factory=ToolUpdate)

    def add_to(self, conversation: Conversation) -> None:
        conversation.effort = self.reasoning.effort or conversation.effort
        conversation.format = self.text.format or conversation.format
        update, transcript = self.tools, conversation.transcript
        added = (tool for entry in update.replace or update.add for tool in entry.tools_in(conversation))
        removed = (name for named in update.remove for name in named.names_in(conversation))
        if update.replace is None:
            conversation.note(transcript.withdraw(removed), transcript.load(added))
        else:
            conversation.note(*transcript.replace_tools(added))


class OtherItem(Item):
    """A call of a tool that is no function, its output, or something that no template has a place for."""

    model_config = ConfigDict(extra="allow")

    type: str
    id: str = ""
    call_id: str = ""

    def add_to(self, conversation: Conversation) -> None:
        transcript, name = conversation.transcript, self.type.removesuffix("_call")
        rest: Schema = readable(self.model_extra)
        if name == "image_generation":
            rest["result"] = left_out("image")
        if self.type.endswith("_output"):  # local_shell's names its call in `id`
            rest.pop("max_output_length", None)
            is_plain = rest.keys() <= {"output", "status"} and rest.get("status") != "failed"
            transcript.result(self.call_id or self.id, as_text(rest.get("output", "Done.") if is_plain else rest))
        elif name in BUILT_INS:
            transcript.reply(call=Call(self.call_id, name, _arguments(name, (self.model_extra or {}))))
        elif self.call_id or name != self.type:
            status, results = rest.pop("status", "completed"), {key: rest.pop(key) for key in _RESULTS if key in rest}
            transcript.reply(call=Call(self.call_id or self.id, name, rest))
            if not self.call_id:  # it ran at OpenAI, and holds its own result
                transcript.result(self.id, as_text(results or status))
        elif "compaction" in self.type:
            transcript.say("user", left_out("an encrypted summary of the conversation"))
        else:
            transcript.say("user", as_text({"type": self.type, **rest}))


def _arguments(name: str, item: dict[str, Any]) -> Schema:
    """As the model wrote them, so without what was filled in for the client."""
    given = item.get(BUILT_INS[name].key)
    pairs = given.items() if isinstance(given, dict) else ()
    return {
        key: value for key, value in pairs if value is not None and (key, value) not in (("type", "exec"), ("env", {}))
    }


_CLASSES: dict[str | None, type[Item]] = {
    **dict.fromkeys((None, "message"), MessageItem),
    **dict.fromkeys(("function_call", "custom_tool_call"), CallItem),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), OutputItem),
    **dict.fromkeys(("additional_tools", "tool_search_output"), ToolsItem),
    "agent_message": AgentMessageItem,
    "reasoning": ReasoningItem,
    "configuration_update": ConfigurationItem,
}
DocumentedItem = MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem | OtherItem
InputItem = Annotated[Item, by_type(lambda kind: _CLASSES.get(kind, OtherItem), DocumentedItem)]
