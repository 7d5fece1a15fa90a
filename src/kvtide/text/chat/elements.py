"""Arguments that nest as XML does: an object's members and an array's items are elements within their owner."""

import re
from typing import Any

from kvtide.text.chat.formats import ITEM, Parameters
from kvtide.text.chat.values import Schema, branches, from_text, member_of, types_of

_MAX_DEPTH = 32  # what lies deeper stays text


def read_elements(text: str, each: Parameters, schema: Schema, root: Schema, depth: int = 0) -> Any:
    """The value of an element with this text. Only the schema tells an empty array from an empty string."""
    types = types_of(schema, root)
    may_nest = depth < _MAX_DEPTH and (not types or types & {"array", "object"})
    children = _children(text, each) if may_nest else None
    if children is None or (not children and (not types or "string" in types)):
        return from_text(text, types)
    if all(name == ITEM for name, _ in children) and (not types or "array" in types):
        item = {"anyOf": [branch["items"] for branch in branches(schema, root) if "items" in branch]}
        return [read_elements(inner, each, item, root, depth + 1) for _, inner in children]
    return {
        name: read_elements(inner, each, member_of(name, schema, root), root, depth + 1) for name, inner in children
    }


def _children(text: str, each: Parameters) -> list[tuple[str, str]] | None:
    """Each one's name and text. None, if the text holds anything else."""
    opener = re.compile(rf"\s*+{re.escape(each.key)}([^<>/\n]{{1,256}}?){re.escape(each.other[0])}")
    children, at = [], 0
    while found := opener.match(text, at):
        closer, depth = each.named(found[1]).other[1], 1
        for tag in re.compile(f"{re.escape(closer)}|{re.escape(found[0].lstrip())}").finditer(text, found.end()):
            if not (depth := depth + (-1 if tag[0] == closer else 1)):
                break
        if depth:
            return None
        children.append((found[1], text[found.end() : tag.start()]))
        at = tag.end()
    return None if text[at:].strip() else children
