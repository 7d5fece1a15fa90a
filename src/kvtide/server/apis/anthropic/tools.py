"""Anthropic's tools. Those that a client runs come without a schema, since Claude knows them; other models need one."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from kvtide.server.apis.fields import Integer, Items, Name, Schema, require
from kvtide.server.http.body import Fields
from kvtide.text.chat.conversation import Tool, ToolChoice

_VERSION = re.compile(r"_\d{8}$")
_SEARCHES = "tool_search_tool_regex", "tool_search_tool_bm25"
# These run at Anthropic, and are left out: agents send them along unasked.
_HOSTED = "web_search", "web_fetch", "code_execution", "advisor", "mcp_toolset", *_SEARCHES
_WITH_UNDO = "text_editor_20241022", "text_editor_20250124"


def _text(description: str) -> Schema:
    return {"type": "string", "description": description}


def _object(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _file_commands(commands: Sequence[str], *required: str, **more: Schema) -> Schema:
    return _object(
        "command",
        *required,
        command={"type": "string", "enum": ["view", "create", "str_replace", "insert", *commands]},
        path=_text("The file, or for view also a directory"),
        view_range={"type": "array", "items": {"type": "integer"}, "description": "For view: first and last line"},
        file_text=_text("For create: the whole text"),
        old_str=_text("For str_replace: text that occurs exactly once in the file"),
        new_str=_text("For str_replace: what takes its place"),
        insert_line={"type": "integer", "description": "For insert: the line after which to insert, or 0"},
        **more,
    )


def _editor(version: str) -> Schema:
    inserted = {"new_str": _text("For str_replace and insert: the new text")}
    if version > "text_editor_20250429":
        inserted = {"insert_text": _text("For insert: the new text")}
    schema = _file_commands(["undo_edit"] * (version in _WITH_UNDO), "path")
    return schema | {"properties": schema["properties"] | inserted}


_BASH = _object(
    command=_text("The command line"),
    restart={"type": "boolean", "description": "Start a fresh shell instead of running a command"},
)
_MEMORY = _file_commands(
    ["delete", "rename"],
    insert_text=_text("For insert: the new text"),
    old_path=_text("For rename: the present path"),
    new_path=_text("For rename: the new path"),
)
_CLIENTS = {
    "bash": ("Runs a command in a bash shell, which keeps its state between calls.", _BASH),
    "text_editor": ("Views, creates and edits text files.", None),  # its schema depends on the version
    "memory": ("Keeps notes between conversations, in files under /memories. View that before you begin.", _MEMORY),
    "wait": ("Waits until a running tool call has a result.", _object(timeout_seconds={"type": "integer"})),
}


class MessagesTool(Fields):
    type: str = "custom"
    name: Name = ""
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: Items[Schema] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: Items[str] = Field(default_factory=lambda: ["direct"])
    max_wait_seconds: Integer | None = None

    @field_validator("type")
    @classmethod
    def _check_type(cls, given: str) -> str:
        if (family := _VERSION.sub("", given)) not in ("custom", *_CLIENTS, *_HOSTED):
            cause = "works by screenshots" if family.startswith(("computer", "browser")) else "is not known"
            raise ValueError(f"is {given!r:.50}, a tool that {cause}; leave it out, or send it with an input_schema")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self, *([] if self.family in _HOSTED else ["name"]))
        return self

    @property
    def family(self) -> str:
        return _VERSION.sub("", self.type)

    def for_model(self, is_listed: bool = True) -> list[Tool]:
        """Empty if only Anthropic's side would run it or call it."""
        if self.family in _HOSTED or "direct" not in self.allowed_callers:
            return []
        description, schema = _CLIENTS.get(self.family, (self.description, self.input_schema))
        notes = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        if self.max_wait_seconds is not None:
            notes.append(f"One wait lasts at most {self.max_wait_seconds} seconds.")
        if notes:
            description = "\n".join(filter(None, [description, *notes]))
        schema = _editor(self.type) if self.family == "text_editor" else schema
        return [Tool(self.name, description, schema, self.strict, is_listed=is_listed)]


def declared(tools: Sequence[MessagesTool]) -> Iterator[Tool]:
    """A deferred tool waits for a search. If that would run at Anthropic, nothing here could find it."""
    can_wait = not any(tool.family in _SEARCHES for tool in tools)
    for tool in tools:
        yield from tool.for_model(is_listed=not (tool.defer_loading and can_wait))


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use)
