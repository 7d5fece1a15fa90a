"""A client sends its whole history with each request, so to refuse a part of it would end that chat for good."""

from typing import Any

from kvtide.server.http.body import MEDIA

_PART_LISTS = "content", "output"


def left_out(medium: str) -> str:
    """What the model reads in place of a picture or the like."""
    return f"[{medium} left out: this model reads only text]"


def mend_history(items: list[Any]) -> None:
    """Turn media and refusals into text parts, in place, in the raw messages or items of any API.

    Media that the user has only just attached stay, to be refused: the user can take them out, and should not get an
    answer from a model that never saw them.
    """
    newest = _newest_question(items)
    for item in items:
        _mend(item, keeps_media=item is newest)


def _newest_question(items: list[Any]) -> object:
    """Agents put what a tool has shown in a user's message, with its result or after it. That is no question."""
    turns = [item for item in items if isinstance(item, dict) and item.get("role") not in ("system", "developer")]
    if turns and turns[-1].get("role") == "user" and not any(map(_has_result, turns[-2:])):
        return turns[-1]
    return None


def _has_result(item: dict[str, Any]) -> bool:
    parts = item["content"] if item.get("role") == "user" and isinstance(item.get("content"), list) else ()
    is_result = item.get("role") in ("tool", "function") or _type(item).endswith("_output")
    return is_result or any(_type(part) == "tool_result" for part in parts)


def _mend(holder: object, keeps_media: bool) -> None:
    for name in _PART_LISTS:
        if not isinstance(holder, dict) or not isinstance(parts := holder.get(name), list):
            continue
        for at, part in enumerate(parts):
            if _type(part) == "refusal":
                parts[at] = {"type": "text", "text": part.get("refusal")}
            elif not (medium := _medium(part)):
                _mend(part["source"] if _type(part) == "document" else part, keeps_media)
            elif not keeps_media:
                parts[at] = {"type": "text", "text": left_out(medium)}


def _medium(part: Any) -> str | None:
    kind = _type(part)
    if kind == "text" or (kind == "document" and _type(part.get("source")) in ("text", "content")):
        return None
    return next((medium for medium in MEDIA if medium in kind), None)


def _type(part: object) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    return kind if isinstance(kind, str) else ""
