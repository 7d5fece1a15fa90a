"""OpenAI's tools as functions. Those that a client runs come without a schema, since OpenAI's models know them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import orjson
from pydantic import Field, field_validator, model_validator

from kvtide.server.apis.fields import Items, Name, Schema, require
from kvtide.server.apis.openai.custom import custom_tool
from kvtide.server.http.body import Fields
from kvtide.text.chat.conversation import Tool

# These run at OpenAI, and are left out: agents send them along unasked.
_HOSTED = "web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock", "programmatic_tool"
_SEEING = "computer", "video_read"
_NAMED = "function", "custom", "namespace"
_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}


def _object(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


class _ShellAction(Fields):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _LocalShellAction(Fields):
    type: Literal["exec"] = "exec"
    command: list[str]
    env: dict[str, str] = Field(default_factory=dict)
    working_directory: str | None = None
    timeout_ms: int | None = None


class _PatchOperation(Fields):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self, *([] if self.type == "delete_file" else ["diff"]))
        return self


class BuiltIn(NamedTuple):
    """A tool whose call is an item of its own type, which holds the arguments as an object."""

    key: str  # where it holds them
    shape: type[Fields] | None  # what the client can read there
    description: str
    parameters: Schema

    def read(self, arguments: str) -> Schema | None:
        """None if the client could not read them."""
        try:
            given = orjson.loads(arguments)
            given = self.shape.model_validate(given).model_dump(exclude_none=True) if self.shape else given
        except ValueError:
            return None
        return given if isinstance(given, dict) else None


BUILT_INS = {
    "shell": BuiltIn(
        "action",
        _ShellAction,
        "Runs command lines in a shell, one after another.",
        _object("commands", commands=_TEXTS, timeout_ms=_INTEGER, max_output_length=_INTEGER),
    ),
    "local_shell": BuiltIn(
        "action",
        _LocalShellAction,
        'Runs a program with its arguments, such as ["bash", "-c", "ls"].',
        _object("command", command=_TEXTS, working_directory=_TEXT, timeout_ms=_INTEGER),
    ),
    "apply_patch": BuiltIn(
        "operation",
        _PatchOperation,
        "Creates, changes or deletes a file. To create one, diff is its text with + before each line. To change one, "
        "diff has hunks: a line @@, then lines that begin with a space (kept), - (removed) or + (added). "
        "To delete one, diff is empty.",
        _object(
            *("type", "path", "diff"),
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
    ),
    "tool_search": BuiltIn("arguments", None, "Finds further tools, and loads them.", _object("query", query=_TEXT)),
}


class Offer(NamedTuple):
    """A tool as the model knows it, and as the client does."""

    tool: Tool
    type: str
    name: str
    namespace: str


class TextFormat(Fields):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Skill(Fields):
    name: str = ""
    description: str = ""
    path: str = ""


class ShellEnvironment(Fields):
    type: str = "local"
    skills: Items[Skill] = Field(default_factory=list)


class ResponsesFunction(Fields):
    type: str
    name: Name = ""
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: Items[str] = Field(default_factory=lambda: ["direct"])
    format: TextFormat = Field(default_factory=TextFormat)  # a custom tool's
    environment: ShellEnvironment = Field(default_factory=ShellEnvironment)
    execution: Literal["server", "client"] = "server"  # of a tool search

    @model_validator(mode="before")
    @classmethod
    def _strip_others(cls, given: Any) -> object:
        """Their fields have some of these names, with other meanings."""
        kind = given.get("type") if isinstance(given, dict) else None
        return {"type": kind} if isinstance(kind, str) and kind not in (*_NAMED, *BUILT_INS) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self, *(["name"] if self.type in _NAMED else []))
        return self

    @property
    def is_clients(self) -> bool:
        """Whether the model calls it and the client runs it."""
        runs_here = self.execution == "client" if self.type == "tool_search" else self.environment.type == "local"
        return self.type in ("function", "custom", *BUILT_INS) and runs_here and "direct" in self.allowed_callers

    def for_model(self, namespace: str) -> Tool:
        if built_in := BUILT_INS.get(self.type):
            skills = [f"Skill {one.name}, in {one.path}: {one.description}" for one in self.environment.skills]
            description = "\n".join([self.description or built_in.description, *skills])
            # Strict, since a call of another shape could not be handed to the client.
            return Tool(self.type, description, self.parameters or built_in.parameters, built_in.shape is not None)
        name = qualified(namespace, self.name)
        if self.type == "custom":
            return custom_tool(name, self.description, self.format.syntax, self.format.definition)
        return Tool(name, self.description, self.parameters, self.strict)


class PastTool(ResponsesFunction):
    """In a history, where one that cannot be offered is passed over."""

    tools: Items[ResponsesFunction] = Field(default_factory=list)  # of a namespace


class ResponsesTool(PastTool):
    @field_validator("type")
    @classmethod
    def _check_type(cls, given: str) -> str:
        if given not in (*_NAMED, *BUILT_INS) and not given.startswith(_HOSTED):
            cause = "works by pictures" if given.startswith(_SEEING) else "is not known"
            raise ValueError(f"is {given!r:.50}, a tool that {cause}; leave it out, or send it as a function")
        return given


def offers(tools: Sequence[PastTool], may_defer: bool = False) -> Iterator[Offer]:
    """A deferred tool waits for a search, if the client runs one."""
    may_defer &= any(tool.type == "tool_search" and tool.is_clients for tool in tools)
    for given in tools:
        namespace = given.name if given.type == "namespace" else ""
        about = f"About all of {namespace}: {given.description}" if namespace and given.description else ""
        for function in given.tools if namespace else [given]:
            if function.is_clients:
                tool = replace(function.for_model(namespace), is_listed=not (may_defer and function.defer_loading))
                if about:  # said once
                    tool, about = replace(tool, description=f"{tool.description or ''}\n{about}".lstrip()), ""
                yield Offer(tool, function.type, function.name, namespace)


def qualified(namespace: str, name: str) -> str:
    """`functions` is where tools without a namespace are."""
    return name if namespace in ("", "functions") else f"{namespace}.{name}"
