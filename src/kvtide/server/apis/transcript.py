"""Messages and Responses tell a conversation as a row of small things. This gathers them into a template's messages."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pydantic import PlainValidator

from kvtide.server.apis.history import left_out
from kvtide.server.http.body import Fields
from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import Call, Chat, Tool, ToolChoice, assistant_message, tool_message
from kvtide.text.template import Message

T = TypeVar("T")
MAX_TOOL_CHANGES = 2**16
_BOOKKEEPING = frozenset({"id", "call_id", "tool_use_id", "caller", "cache_control", "signature", "fingerprint"})


@dataclass
class _Reply:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


class Transcript:
    """A tool that comes or goes in mid-conversation is told of in place, so the prompt before it stays cached."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        """A tool that is not listed waits until `load` names it."""
        self._entries: list[Message | _Reply] = []
        self._has_replied = False
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise InvalidRequestError(f"tools has two that are named {tool.name!r:.200}", "tools")
        self._offered = {name for name, tool in self._tools.items() if tool.is_listed}
        self._described = set(self._offered)
        self._num_changes = 0

    def say(self, role: str, text: str) -> None:
        self._entries.append({"role": role, "content": text})

    def reply(self, text: str | None = None, thought: str = "", call: Call | None = None) -> None:
        """What the assistant gives in a row is one message."""
        if not self._entries or not isinstance(reply := self._entries[-1], _Reply):
            self._entries.append(reply := _Reply())
        reply.texts += [] if text is None else [text]
        reply.thoughts.append(thought)
        reply.calls += [call] if call else []
        self._has_replied = True

    def result(self, call_id: str, text: str) -> None:
        self._entries.append(tool_message(call_id, text))

    def restart(self) -> None:
        """Drop all but the opening system message. A summary takes its place."""
        self._entries[:] = [one for one in self._entries[:1] if not isinstance(one, _Reply) and one["role"] == "system"]

    def forget_earlier_thoughts(self) -> None:
        is_earlier = False
        for entry in reversed(self._entries):
            if not isinstance(entry, _Reply):
                is_earlier |= entry["role"] == "user"
            elif is_earlier:
                entry.thoughts.clear()

    def load(self, tools: Iterable[Tool | str]) -> str:
        """Offer tools, each given whole or by its name. Return what the model must be told, if anything."""
        lines = []
        for given in self._counted(tools):
            known = self._tools.get(given if isinstance(given, str) else given.name)
            if not (tool := known if isinstance(given, str) else given):
                continue
            tool = replace(tool, is_listed=not self._has_replied or bool(known and known.is_listed))
            if tool != known or tool.name not in self._described:
                lines.append(json.dumps(tool.for_template()["function"], ensure_ascii=False))
            elif tool.name not in self._offered:
                lines.append(tool.name)
            self._tools[tool.name] = tool
            self._offered.add(tool.name)
            self._described.add(tool.name)
        return "\n".join(["You can now call these functions:", *lines]) if lines and self._has_replied else ""

    def withdraw(self, names: Iterable[str]) -> str:
        """Likewise. They stay in the prompt, and can no longer be called."""
        gone = sorted(self._offered.intersection([*self._counted(names)]))
        self._offered.difference_update(gone)
        return f"You can no longer call these functions: {', '.join(gone)}" if gone else ""

    def replace_tools(self, tools: Iterable[Tool | str]) -> tuple[str, str]:
        wanted = [*self._counted(tools)]
        names = {tool if isinstance(tool, str) else tool.name for tool in wanted}
        return self.withdraw(self._offered - names), self.load(wanted)

    def chat(self, choice: ToolChoice, variables: Mapping[str, Any]) -> Chat:
        demanded = set(choice.names or ()) - self._offered
        tools = [
            replace(tool, is_listed=True) if name in demanded else tool
            for name, tool in self._tools.items()
            if tool.is_listed or name in self._offered or name in demanded
        ]
        if not any(tool.is_listed for tool in tools):  # only its list of tools tells a model how to write a call
            tools = [replace(tool, is_listed=True) for tool in tools]
        if choice.names is None and len(self._offered) < len(tools):
            choice = replace(choice, names=sorted(self._offered))
        messages = [
            assistant_message("\n".join(one.texts), "".join(one.thoughts), one.calls)
            if isinstance(one, _Reply)
            else one
            for one in self._entries
            if not isinstance(one, _Reply) or one.texts or one.calls
        ]
        return Chat(messages, tools, choice, variables)

    def _counted(self, tools: Iterable[T]) -> Iterator[T]:
        """A few bytes can name a whole namespace, again and again."""
        for tool in tools:
            self._num_changes += 1
            if self._num_changes > MAX_TOOL_CHANGES:
                message = f"tools are added or removed more than {MAX_TOOL_CHANGES:,} times; send a shorter history"
                raise InvalidRequestError(message, "messages")
            yield tool


def by_type(choose: Callable[[str | None], type[Fields]], documented: object) -> PlainValidator:
    """Reads an object as the class that its `type` chooses. Unlike a union, this keeps the tag out of errors."""

    def read(given: object) -> Fields:
        kind = given.get("type") if isinstance(given, dict) else None
        return choose(kind if isinstance(kind, str) else None).model_validate(given)

    return PlainValidator(read, json_schema_input_type=documented)


def readable(given: object) -> Any:
    """Of something that has no form of its own in a template, all that a model can make sense of."""
    if isinstance(given, list):
        return [*map(readable, given)]
    if not isinstance(given, dict):
        return given
    return {
        name: left_out("data") if _is_payload(given, name) else readable(value)
        for name, value in given.items()
        if value is not None and name not in _BOOKKEEPING and not name.startswith("encrypted_")
    }


def as_text(given: object) -> str:
    return given if isinstance(given, str) else json.dumps(readable(given), ensure_ascii=False)


def _is_payload(holder: dict[str, Any], name: str) -> bool:
    is_data_url = isinstance(holder[name], str) and holder[name].startswith("data:") and ";base64," in holder[name][:99]
    return is_data_url or (name == "data" and holder.get("type") == "base64")
