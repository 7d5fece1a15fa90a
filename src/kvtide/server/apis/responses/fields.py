"""A Responses request, and the conversation that it stands for."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from kvtide.server.apis.fields import Items, Reasoning, TurnFields
from kvtide.server.apis.openai.fields import ToolChoiceFields
from kvtide.server.apis.responses.items import (
    Conversation,
    DocumentedItem,
    InputItem,
    Item,
    OtherItem,
    TextOptions,
)
from kvtide.server.apis.responses.tools import BUILT_INS, ResponsesTool, offers, qualified
from kvtide.server.http.body import Fields
from kvtide.text.chat.conversation import Chat, ToolChoice


class ResponsesReasoning(Reasoning):
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    experimental: object = None

    @field_validator("experimental")
    @classmethod
    def _refuse(cls, given: object) -> None:
        if given:
            raise ValueError("is not supported; leave it out")


class PromptCacheOptions(Fields):
    prewarm: bool = False


class History(Fields):
    input: Items[InputItem]


class ResponsesFields(TurnFields):
    history_field: ClassVar = "input"
    limit_field: ClassVar = "max_output_tokens"

    input: Items[InputItem] = Field(default_factory=list)
    previous_response_id: str | None = None
    instructions: str | None = None
    tools: Items[ResponsesTool] = Field(default_factory=list)
    tool_choice: ToolChoiceFields | None = None
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ResponsesReasoning = Field(default_factory=ResponsesReasoning)
    include: Items[str] = Field(default_factory=list)
    prompt_cache_options: PromptCacheOptions = Field(default_factory=PromptCacheOptions)
    metadata: dict[str, Any] = Field(default_factory=dict)

    @field_validator("input", mode="before", json_schema_input_type=str | list[DocumentedItem])
    @classmethod
    def _as_items(cls, given: object) -> object:
        return as_items(given)

    @field_validator("input")
    @classmethod
    def _refuse_compacting(cls, items: list[Item]) -> list[Item]:
        if items and isinstance(items[-1], OtherItem) and items[-1].type == "compaction_trigger":
            raise ValueError("ends in a compaction_trigger, which is not supported; ask the model for a summary")
        return items

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, given: list[str]) -> list[str]:
        if "message.output_text.logprobs" in given:
            raise ValueError("asks for logprobs, which only chats and completions give")
        return given

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _name_as_the_model_does(cls, given: object) -> object:
        if isinstance(given, dict) and isinstance(given.get("tools"), list):
            return given | {"tools": [*map(_as_function, given["tools"])]}
        return _as_function(given)

    @cached_property
    def conversation(self) -> Conversation:
        conversation = Conversation(offers(self.tools, may_defer=True), self.effort, self.text.format)
        conversation.note(self.instructions or "")
        for item in self.input:
            item.add_to(conversation)
        if self.reasoning.context == "current_turn":
            conversation.transcript.forget_earlier_thoughts()
        return conversation

    def structures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from super().structures()
        if self.conversation.format:
            yield from self.conversation.format.structures("text.format")

    def chat(self) -> Chat:
        parallel, conversation = self.parallel_tool_calls, self.conversation
        choice = self.tool_choice.choice(parallel) if self.tool_choice else ToolChoice(parallel=parallel)
        if choice.names:  # a choice need not give the namespace
            known = {offer.name: name for name, offer in conversation.offers.items() if offer.name != name}
            names = [name if name in conversation.offers else known.get(name, name) for name in choice.names]
            choice = replace(choice, names=names)
        return conversation.transcript.chat(choice, self.variables(conversation.effort))


def as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _as_function(given: Any) -> object:
    match given:
        case {"type": str(kind)} if kind in BUILT_INS:
            return {"type": "function", "name": kind}
        case {"name": str(name), "namespace": str(namespace)}:
            return given | {"name": qualified(namespace, name)}
    return given
