"""What every API's chat request comes down to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvtide.support.errors import InvalidRequestError
from kvtide.text.template import Message


class Call(NamedTuple):
    id: str
    name: str
    arguments: str | Mapping[str, Any]  # as text, it is what the model wrote, and so perhaps not valid JSON


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool = False  # whether every call must meet it, and not only a forced one
    is_listed: bool = True  # if not, a message describes it, so that the prompt's beginning stays as it was

    def for_template(self) -> dict[str, Any]:
        parts = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {name: value for name, value in parts.items() if value is not None}}


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None  # the only tools that may be called; the prompt still shows all
    parallel: bool = True


@dataclass(frozen=True)
class Chat:
    """Messages have the form that transformers gives to templates."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        known: set[str] = set()
        for tool in self.tools:
            if tool.name in known:
                raise InvalidRequestError(f"tools has two that are named {tool.name!r:.200}", "tools")
            known.add(tool.name)
        for name in set(self.choice.names or ()) - known:
            raise InvalidRequestError(f"tool_choice names {name!r:.200}, which is no function in tools", "tool_choice")
        if self.choice.mode == "required" and not self.callable_tools:
            raise InvalidRequestError("tool_choice requires a call, but tools holds no function", "tool_choice")

    @property
    def callable_tools(self) -> Sequence[Tool]:
        if self.choice.mode == "none":
            return ()
        names = None if self.choice.names is None else set(self.choice.names)
        return [tool for tool in self.tools if names is None or tool.name in names]


def assistant_message(text: str, reasoning: str | None = None, calls: Sequence[Call] = ()) -> dict[str, Any]:
    """What is empty has no key: templates test for the keys."""
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _parsed(call.arguments)}}
            for call in calls
        ]
    return message


def tool_message(call_id: str, text: str) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def _parsed(arguments: str | Mapping[str, Any]) -> object:
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):  # refusing a call that the model botched would end its conversation for good
        return arguments
