"""Arguments' values: read from JSON's, Python's or Gemma's literals, and given the types of their schema."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import orjson

Schema = Mapping[str, Any]

_MAX_SCHEMAS = 64  # looked at for one value: references can go in circles
_MAX_CHOICES = 256  # of an enum, to learn its types
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_WORDS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\'\"/\n", [*"\a\b\f\n\r\t\v\\'\"/", ""], strict=True))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def read_json(text: str) -> Any:
    """Raises ValueError unless the value can also be sent on, within the body of a reply."""
    try:
        value = json.loads(text)
        orjson.dumps([[[[[[[[value]]]]]]]])  # it refuses deep nesting, long integers and half characters
        to_json(value)
    except (RecursionError, orjson.JSONEncodeError) as error:
        raise ValueError(error) from error
    return value


def read_literal(text: str, quote: str = "") -> Any:
    """Of JSON or Python. Keys need no quotes, and a string may stand as it is between two of `quote`."""

    def as_json(match: re.Match[str]) -> str:
        if match["raw"] is not None:
            return to_json(match["raw"])
        if match["quote"]:
            return to_json(_unescaped(match["string"])) if match["closed"] else '"'
        if match["colon"]:
            return to_json(match["word"].rstrip()) + ":"
        return "" if match[0] == "," else _WORDS.get(match[0].rstrip(), match[0])

    with suppress(ValueError):
        return read_json(text)
    return read_json(_tokens(quote).sub(as_json, text))


@lru_cache(16)
def _tokens(quote: str) -> re.Pattern[str]:
    """A string that is not closed matches too, so that nothing is searched twice."""
    raw = re.escape(quote) or "(?!)"
    return re.compile(
        rf"{raw}(?P<raw>.*?)(?:{raw}|\Z)"
        r"""|(?P<quote>"{3}|'{3}|["'])(?P<string>(?:\\.?|(?!(?P=quote)).)*+)(?P<closed>(?P=quote))?"""
        r"|(?P<word>[\w$@#.+/-][\w$@#.+/ -]*+)(?P<colon>:)?|[()]|,(?=\s*+[]})])",
        re.DOTALL,
    )


def _unescaped(text: str) -> str:
    def meaning(match: re.Match[str]) -> str:
        if len(match[1]) > 1 and (code := int(match[1][1:], 16)) <= sys.maxunicode:
            return chr(code)
        return _ESCAPED.get(match[1], match[0])

    return _ESCAPE.sub(meaning, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def branches(schema: object, root: Schema) -> Iterator[Schema]:
    """The alternatives that a schema allows, each with at most one type and no reference at its top."""
    pending, room = [schema if isinstance(schema, Mapping) else {}], _MAX_SCHEMAS
    while pending:
        one = pending.pop()
        key = next((key for key in ("$ref", "anyOf", "oneOf", "allOf", "type") if _has_parts(one, key)), None)
        parts = [] if key is None else [referred(one[key], root)] if key == "$ref" else one[key]
        if not 0 < len(parts) <= room:
            yield one
            continue
        room -= len(parts)
        rest = {name: value for name, value in one.items() if name != key}
        for part in reversed(parts):
            pending.append(rest | ({"type": part} if key == "type" else {**part} if isinstance(part, Mapping) else {}))


def _has_parts(schema: Schema, key: str) -> bool:
    value = schema.get(key)
    if key == "$ref":
        return isinstance(value, str)
    return isinstance(value, list) and (len(value) == 1 if key == "allOf" else bool(value))


def referred(reference: object, root: Any) -> object:
    """None, unless it names a part of the root."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    try:
        for step in reference.split("/")[1:]:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            root = root[int(name) if isinstance(root, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def choices(branch: Schema) -> list[Any] | None:
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) else None


def properties(branch: Schema) -> Schema:
    found = branch.get("properties")
    return found if isinstance(found, Mapping) else {}


def member_of(name: str, owner: Schema, root: Schema) -> Schema:
    return {"anyOf": [properties(whole)[name] for whole in branches(owner, root) if name in properties(whole)]}


def types_of(schema: Schema, root: Schema) -> frozenset[str]:
    """Those that a value may have. None at all, if the schema does not say.

    Beside other types, each string of an enum is named too, in quotes: so "7" is not taken for a number.
    """
    types, strings = set[str](), set[str]()
    for branch in branches(schema, root):
        if listed := (choices(branch) or [])[:_MAX_CHOICES]:
            types.update(map(type_of, listed))
            strings.update(f'"{value}"' for value in listed if isinstance(value, str))
        elif isinstance(branch.get("type"), str):
            types.add(branch["type"])
        else:
            return frozenset()
    types |= {"integer"} if "number" in types else set()
    return frozenset(types | strings if len(types) > 1 else types)


def from_text(text: str, types: frozenset[str]) -> Any:
    """The value of a text that does not show whether it is a string."""
    if f'"{text}"' in types:
        return text
    with suppress(ValueError):
        value = read_literal(text.strip())
        if isinstance(value, float) and value.is_integer() and types & {"integer", "number"} == {"integer"}:
            return read_json(str(int(value)))
        if not isinstance(value, str) and (type_of(value) in types or "string" not in types):
            return value
    return text


def retyped(value: Any, types: frozenset[str]) -> Any:
    """Models quote numbers, and leave digits unquoted. A value that can be read as no such type stays as it is."""
    if not types or type_of(value) in types or value is None:
        return value
    if not isinstance(value, str):
        return to_json(value) if "string" in types else value
    other = from_text(value, types)
    return other if type_of(other) in types else value
