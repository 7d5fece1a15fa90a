"""The grammar of tool calls, from the description of their format."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kvtide.text.chat.conversation import Tool
from kvtide.text.chat.formats import ITEM, NAME, CallFormat, Parameters
from kvtide.text.chat.values import Schema, branches, choices, properties
from kvtide.text.grammar.rules import ANY_KEY, ANYTHING, Rules, either, quoted
from kvtide.text.grammar.subschemas import without_dead_ends

_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # as templates write
_LOOSE_STYLE = {**_STYLE, "lenient": True, "coerce_one_of": True}  # passes over what it cannot express
_MAX_DEPTH = 4  # of values in their format's own notation; those within are JSON, which the parser reads too
_MAX_LOOSE_LENGTH = 4096  # a longer bound might not compile, which must not fail a loose tool
_NOTES = {"type", "title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_DATE, _TIME = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])", "([01][0-9]|2[0-3])(:[0-5][0-9]){2}"
_ZONE = r"(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME + _ZONE,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}


def calls_rule(rules: Rules, form: CallFormat, tools: Sequence[Tool], is_parallel: bool) -> str:
    """All that follows the format's `before`."""
    options = (
        f"{quoted(tool.name)} {rules.literal(form.head[1].replace(NAME, tool.name))} "
        + _Arguments(rules, tool, form).rule()
        for tool in tools
    )
    call = rules.define("call", f"{rules.literal(form.head[0])} {either(*options)} {rules.literal(form.tail)}")
    more = f"({rules.literal(form.between)} {call})*" if is_parallel and form.between else ""
    return f"{call} {more} {rules.literal(form.after)}"


class _Arguments:
    def __init__(self, rules: Rules, tool: Tool, form: CallFormat) -> None:
        self._rules, self._is_strict, self._each = rules, tool.strict, form.parameters
        schema: dict[str, Any] = {"type": "object", **(tool.parameters or {"properties": {}})}
        if not tool.strict:
            with suppress(RecursionError):
                schema = without_dead_ends(schema)
        # JSON Schema allows any further property, but a function takes no argument that it has not named.
        self._root: Schema = {"additionalProperties": False, **schema} if "properties" in schema else schema

    def rule(self) -> str:
        if not self._each:
            return self._json(self._root)
        if self._is_strict:  # never reached, but compiled: so the same keywords are refused in every format
            self._json(self._root)
        options = [self._members(one, self._each, 0) for one in branches(self._root, self._root)]
        return either(*filter(None, options)) + "?" * ("" in options) if any(options) else ""

    def _members(self, schema: Schema, each: Parameters, depth: int) -> str:
        """In the schema's order. Nothing, if it has none."""
        rules, separator = self._rules, self._rules.literal(each.separator)
        if "properties" not in schema:
            member = rules.define("any", f"{rules.literal(each.key)} {ANY_KEY} {self._value({}, each, depth)}")
            return f"({member} ({separator} {member})*)?"
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        first = rest = ""  # the members from here on, if none or if some have come before
        may_be_empty = True
        for name, value in reversed([*properties(schema).items()]):
            member, is_optional = self._member(name, value, each, depth), name not in required
            first = rules.define("first", f"{member} {rest}" + (f" | {first}" if first and is_optional else ""))
            rest = rules.define("rest", f"({separator} {member}){'?' * is_optional} {rest}")
            may_be_empty &= is_optional
        return first and first + "?" * may_be_empty

    def _member(self, name: str, schema: object, each: Parameters, depth: int) -> str:
        value = self._value(schema, each.named(name), depth)
        return self._rules.define("member", f"{self._rules.literal(each.key)} {quoted(name)} {value}")

    def _value(self, schema: object, each: Parameters, depth: int) -> str:
        """From the end of its name."""
        options = [*branches(schema, self._root)]
        if each.other[1] and not each.marks_strings and any(map(_is_any_string, options)):
            options = [{"type": "string"}]  # which covers whatever else could be written
        return self._rules.define("value", either(*(self._option(option, each, depth) for option in options)))

    def _option(self, schema: Schema, each: Parameters, depth: int) -> str:
        rules, kind = self._rules, schema.get("type")
        opener, closer = map(rules.literal, each.other)
        if listed := choices(schema):
            return either(*(self._constant(value, each) for value in listed))
        if kind == "boolean":  # templates write them in JSON's way or in Python's
            return f"{opener} /[tT]rue|[fF]alse/ {closer}"
        if not each.escapes and (kind == "string" or _is_any_string(schema)):
            string = f"{rules.literal(each.string[0])} {self._string(schema, each.string[1])}"
            if kind or not each.marks_strings:
                return string
            return f"{string} | {opener} {self._json(schema)} {closer}"
        if not each.escapes and depth < _MAX_DEPTH and (nested := self._nested(schema, each, depth + 1)):
            return f"{opener} {nested} {closer}"
        return f"{opener} {self._json(schema)} {closer}"

    def _nested(self, schema: Schema, each: Parameters, depth: int) -> str:
        """An array or object in the notation of the arguments. Nothing, if it is JSON or only JSON can meet it."""
        keywords = schema.keys() - _NOTES
        is_array = schema.get("type") == "array" and keywords == {"items"}
        is_object = {"properties"} <= keywords <= {"properties", "required", "additionalProperties"}
        if self._each and self._each.nests:
            if is_array:
                return self._member(ITEM, schema["items"], self._each, depth) + "*"
            return self._members(schema, self._each, depth) if is_object else ""
        if each.other[1]:
            return ""
        if is_array:
            bare = Parameters(string=(each.string[1],) * 2, other=("", ""), separator=each.separator)
            item = self._value(schema["items"], bare, depth)
            return f'"[" ({item} ({quoted(each.separator)} {item})*)? "]"'
        if is_object:
            named = Parameters(string=(":" + each.string[1], each.string[1]), other=(":", ""), separator=each.separator)
            return f'"{{" {self._members(schema, named, depth)} "}}"'
        return ""

    def _constant(self, value: Any, each: Parameters) -> str:
        is_raw = isinstance(value, str) and not each.escapes
        opener, closer = map(self._rules.literal, each.string if is_raw else each.other)
        text = value if is_raw else json.dumps(value, ensure_ascii=False)
        return f"{opener} {quoted(text) if text else ''} {closer}"

    def _string(self, schema: Schema, closer: str) -> str:
        """One that is written as it is, with its closer."""
        limits = [_FORMATS[form]] if (form := str(schema.get("format"))) in _FORMATS else []
        lengths = {name: schema[name] for name in ("minLength", "maxLength") if type(schema.get(name)) is int}
        least, most = lengths.get("minLength", 0), lengths.get("maxLength")
        if lengths and (self._is_strict or 0 <= least <= (least if most is None else most) <= _MAX_LOOSE_LENGTH):
            limits.append(f"(?s:.{{{least},{'' if most is None else most}}})")
        if self._is_strict and isinstance(pattern := schema.get("pattern"), str):
            limits.append(_whole_match(pattern))
        if not limits:
            return self._rules.text_through(ANYTHING, closer)
        has_closer = f"{ANYTHING} {quoted(closer.strip())} {ANYTHING}"
        text = self._rules.define("STRING", " & ".join([*(f"/{limit}/" for limit in limits), f"~({has_closer})"]))
        return self._rules.text_through(text, closer)

    def _json(self, schema: Schema) -> str:
        if "$ref" in str(schema):
            schema = {name: self._root[name] for name in ("$defs", "definitions") if name in self._root} | {**schema}
        return self._rules.json(schema, _STYLE if self._is_strict else _LOOSE_STYLE, "tools")


def _is_any_string(schema: Schema) -> bool:
    return schema.get("type", "string") == "string" and schema.keys() <= _NOTES


def _whole_match(pattern: str) -> str:
    """JSON Schema's patterns match anywhere unless they are anchored, and its \\d is ASCII."""
    spelling = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9a-zA-Z_]"}
    body = re.sub(r"\\.|[/\n]", lambda found: spelling.get(found[0], found[0]), pattern)
    is_closed = re.search(r"(?<!\\)\$\Z", body)
    inner = body[body.startswith("^") : -1 if is_closed else None]
    return f"{'' if body.startswith('^') else '(?s:.*)'}({inner}){'' if is_closed else '(?s:.*)'}"
