"""Writes what a reply must look like as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvtide.sampling_params import StructuredOutputsParams
from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.conversation import Chat, Tool
from kvtide.text.chat.formats import CallFormat
from kvtide.text.chat.parser import Expectation

MAX_CHARS = 2**20
# Denied its line break after a brace, a model writes one within a string; given any white space, it may write no more.
_ANSWER_STYLE = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
_CALL_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # as templates write
_LOOSE_CALL_STYLE = {**_CALL_STYLE, "lenient": True, "coerce_one_of": True}  # passes over what it cannot express
_ANYTHING = "/(?s:.*)/"


class Constraint(NamedTuple):
    field: str  # of the request, for errors
    lark: str
    regex: str | None = None  # what the rules call @inner: a regex, or a grammar of the user's
    grammar: str | None = None
    # A compiled grammar is kept for these alone: finding it ready would show that another has used it.
    tenant: str = ""
    salt: str = ""
    begun: str = ""  # the part of the reply that the prompt holds
    may_restart: bool = False  # if that part does not fit: whether the grammar starts after it, or is refused


class GrammarWriter:
    """For one request. `special_ids` has the tokens that a grammar can only name by their number."""

    def __init__(self, special_ids: Mapping[str, int], expected: Expectation) -> None:
        self._special_ids = special_ids
        self._expected = expected
        self._rules: list[str] = []

    def write(self, structure: StructuredOutputsParams | None, field: str, chat: Chat | None) -> Constraint | None:
        """`field` is where the request has the structure. A reply that is free to call tools may do that instead."""
        form = self._expected.calls
        if chat and form and chat.choice.mode == "required":
            structure, field, reply = None, "tools", self._calls(chat, form, form.before)
        elif structure:
            reply = self._structure(structure, field)
            if chat and form:
                field, reply = f"{field} or tools", f"{reply} | {self._calls(chat, form, form.before)}"
        elif chat and form and (chat.choice.names or any(tool.strict for tool in chat.tools)):
            field, reply = "tools", self._text_or_calls(chat, form)
        else:
            return None
        lark = "\n".join([f"start: {self._thought()} ({reply})", *self._rules])
        constraint = Constraint(field, lark, *((structure.regex, structure.grammar) if structure else ()))
        if sum(len(part or "") for part in constraint[:4]) > MAX_CHARS:
            raise InvalidRequestError(
                f"{field} makes a grammar of more than {MAX_CHARS:,} characters", field.split()[0]
            )
        return constraint

    def _thought(self) -> str:
        if self._expected.thinking == "never":
            return ""
        form = self._expected.thought
        rest = self._text_through("thought", _ANYTHING, form.closer)
        rest += " " + (self._literal(form.bridge) or r"/\n{0,2}/")
        thought = rest if self._expected.thinking == "begun" else f"({self._literal(form.opener)} {rest})?"
        return f"{thought} {self._literal(''.join(form.answer_head))}"

    def _structure(self, structure: StructuredOutputsParams, field: str) -> str:
        if structure.choice is not None:
            self._rules.append(f"CHOICE: {' | '.join(map(_quoted, structure.choice))}")
            return "CHOICE"
        if structure.regex is not None or structure.grammar is not None:
            return "@inner"
        schema = {"type": "object"} if structure.json is None else structure.json
        self._rules.append(f"answer: {_json_rule(_read_schema(schema, field), field, _ANSWER_STYLE)}")
        return "answer"

    def _calls(self, chat: Chat, form: CallFormat, before: str) -> str:
        options = []
        for index, tool in enumerate(chat.callable_tools):
            style = _CALL_STYLE if tool.strict else _LOOSE_CALL_STYLE
            self._rules.append(f"arguments{index}: {_json_rule(_arguments_schema(tool), 'tools', style)}")
            options.append(f"{self._literal(tool.name + form.head[1])} arguments{index}")
        self._rules.append(f"call: {self._literal(form.head[0])} ({' | '.join(options)}) {self._literal(form.tail)}")
        more = f"({self._literal(form.between)} call)*" if chat.choice.parallel else ""
        return f"{self._literal(before)} call {more} {self._literal(form.after)}"

    def _text_or_calls(self, chat: Chat, form: CallFormat) -> str:
        """Free text, until the model begins a call."""
        calls = self._calls(chat, form, form.before.removeprefix(form.opener))
        other_beginnings = [re.escape(self._expected.thought.opener)] * (self._expected.thinking == "maybe")
        other_beginnings += [r"\s*\{"] * form.is_bare
        other_beginnings += [rf"\s*{form.first_opener}"] * bool(form.first_opener)
        self._rules.append(" & ".join([f"TEXT: {_ANYTHING}", *(f"~/{start}(?s:.*)/" for start in other_beginnings)]))
        opening = self._literal(form.opener) if form.is_bare else self._text_through("opening", "TEXT", form.opener)
        opening += f" | {_quoted(form.first_opener)}" * bool(form.first_opener)
        return f"TEXT | ({opening}){'?' if form.is_bare else ''} {calls}"

    def _text_through(self, name: str, text: str, marker: str) -> str:
        """The text, up to the end of the first marker."""
        if marker in self._special_ids:
            return f"{text} {self._literal(marker)}"
        self._rules.append(f"{name}[lazy]: {text} {_quoted(marker)}")
        return name

    def _literal(self, text: str) -> str:
        markers = {*self._expected.thought.markers, *(self._expected.calls.markers if self._expected.calls else ())}
        special = markers & self._special_ids.keys()
        parts = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return " ".join(
            f"<[{self._special_ids[part]}]>" if part in special else _quoted(part) for part in parts if part
        )


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    # JSON Schema allows any further property, but a function takes no argument that it has not named.
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def _read_schema(schema: Mapping[str, Any] | str, field: str) -> Mapping[str, Any]:
    if isinstance(schema, str) and len(schema) > MAX_CHARS:  # parsed, it would take thirty times the room
        raise InvalidRequestError(f"{field} has a schema of more than {MAX_CHARS:,} characters", field)
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} has a schema that is not valid JSON: {error}", field) from error
    if not isinstance(parsed, Mapping):
        raise InvalidRequestError(f"{field} must have a JSON object as its schema", field)
    return parsed


def _json_rule(schema: Mapping[str, Any], field: str, style: Mapping[str, object]) -> str:
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': style}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} has a schema that is not JSON: {error}", field) from error


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
