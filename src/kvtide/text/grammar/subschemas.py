"""Rewrites the parts of a JSON schema."""

from collections.abc import Callable
from typing import Any

from kvtide.text.chat.values import properties, referred

DEFINITIONS = "$defs", "definitions"
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", *DEFINITIONS}
_NESTED = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_MAX_STEPS = 100_000  # in search of what nothing can meet; references can multiply the paths without end

Schema = dict[str, Any]


def rewritten(schema: Schema, rewrite: Callable[[Schema], Schema]) -> Schema:
    """A copy, with each subschema rewritten before the one that holds it."""

    def visit(value: object) -> object:
        if isinstance(value, list):
            return [*map(visit, value)]
        return rewritten(value, rewrite) if isinstance(value, dict) else value

    copy = dict(schema)
    for name, value in schema.items():
        if name in _BY_NAME and isinstance(value, dict):
            copy[name] = {key: visit(one) for key, one in value.items()}
        elif name in _NESTED:
            copy[name] = visit(value)
    return rewrite(copy)


def without_dead_ends(root: Schema) -> Schema:
    """Frees each property that no value can meet, unless it is plainly forbidden and not required."""
    steps = iter(range(_MAX_STEPS))

    def is_dead(schema: object, within: frozenset[str]) -> bool:
        if not isinstance(schema, dict) or next(steps, None) is None:
            return schema is False
        reference = schema.get("$ref")
        if isinstance(reference, str) and (
            reference in within or is_dead(referred(reference, root), within | {reference})
        ):
            return True
        options = _listed(schema, "anyOf") or _listed(schema, "oneOf")
        parts = [*_listed(schema, "allOf"), *(_required(schema).values() if not _listed(schema, "type") else ())]
        return any(is_dead(one, within) for one in parts) or (
            bool(options) and all(is_dead(one, within) for one in options)
        )

    def freed(schema: Schema) -> Schema:
        required = _required(schema)
        for name, one in [*properties(schema).items()]:
            if (one is not False or name in required) and is_dead(one, frozenset()):
                schema["properties"][name] = {}
        return schema

    return rewritten(root, freed)


def _listed(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _required(schema: Schema) -> Schema:
    named = properties(schema)
    return {name: named[name] for name in _listed(schema, "required") if isinstance(name, str) and name in named}
