"""Takes out of a JSON schema what llguidance cannot compile and the client does not insist on.

llguidance itself is asked about each keyword, so no list here can fall behind it.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from llguidance import LLMatcher

from kvtide.text.chat.values import referred
from kvtide.text.grammar.subschemas import DEFINITIONS, Schema, rewritten

_JSON_RULE = re.compile(r"%json (?=\{)")
_OPTIONS = "x-guidance"
_FIRST = "type", "properties", "required", "items"  # of two keywords that clash, these are the ones to keep
_MAX_TRIALS = 5000  # for one grammar; each takes about a millisecond


def loosen_schemas(lark: str) -> str:
    """A lenient schema may lose any keyword. Any other loses only a `format`, which JSON Schema calls a note."""
    parts: list[str] = []
    end, trials = 0, iter(range(_MAX_TRIALS))
    for rule in _JSON_RULE.finditer(lark):
        if rule.start() >= end:
            with suppress(json.JSONDecodeError):  # it stands within a literal
                schema, schema_end = json.JSONDecoder().raw_decode(lark, rule.end())
                if (loosened := _Loosener(schema, trials).loosened()) != schema:
                    parts += lark[end : rule.end()], json.dumps(loosened)
                    end = schema_end
    return "".join(parts) + lark[end:]


class _Loosener:
    def __init__(self, root: Schema, trials: Iterator[int]) -> None:
        self._trials = trials
        self._root = root
        self._options = {_OPTIONS: root.get(_OPTIONS, {})}

    def loosened(self) -> Schema:
        if self._compiles(self._root):
            return self._root
        if not isinstance(options := self._options[_OPTIONS], dict) or not options.get("lenient"):
            return rewritten(self._root, self._without_unknown_format)
        schema = rewritten(self._root, self._fitted)
        if self._compiles(schema):
            return schema
        # What is left is a clash between a reference and its surroundings.
        return rewritten(schema, _without_references)

    def _without_unknown_format(self, schema: Schema) -> Schema:
        if "format" in schema and not self._compiles({"type": "string", "format": schema["format"]}):
            del schema["format"]
        return schema

    def _fitted(self, schema: Schema) -> Schema:
        """Its subschemas are fitted already."""
        if "$ref" in schema and referred(schema["$ref"], self._root) is None:
            del schema["$ref"]
        if isinstance(named := schema.get("properties"), dict):  # one that is no schema must not cost the others
            schema["properties"] = {name: one if isinstance(one, dict | bool) else {} for name, one in named.items()}
        if self._compiles_alone(schema):
            return schema
        kept: Schema = {}
        for name in sorted(schema, key=lambda name: name not in _FIRST):
            if self._compiles_alone(kept | {name: schema[name]}):
                kept[name] = schema[name]
        if "patternProperties" in schema.keys() - kept.keys():  # or the names that it stood for would be forbidden
            kept.pop("additionalProperties", None)
        return kept

    def _compiles_alone(self, schema: Schema) -> bool:
        return self._compiles(rewritten(schema, _without_references))

    def _compiles(self, schema: Schema) -> bool:
        if next(self._trials, None) is None:
            raise ValueError("its schemas have too many parts to find the keywords that no grammar takes; send fewer")
        lark = f"start: %json {json.dumps(schema | self._options)}"
        return not LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))[0]


def _without_references(schema: Schema) -> Schema:
    return {name: value for name, value in schema.items() if name not in ("$ref", *DEFINITIONS)}
