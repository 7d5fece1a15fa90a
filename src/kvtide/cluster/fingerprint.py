"""What the router matches requests by: digests, so that its table is small and holds nobody's words.

A later turn's fingerprint begins with the earlier turn's. System prompts are left out: every replica soon has them
cached, and matching on them would send all conversations to one.
"""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

DIGITS = 8  # of a turn or a piece
_ROOT_DIGITS = 16 * DIGITS  # so long that a conversation's start outweighs the turns that a request adds
_PIECE_CHARACTERS, _PIECE_TOKENS = 256, 64
_MOST_PIECES = 512


def fingerprint(body: dict[str, Any], tenant: str) -> str:
    """Any JSON object has one: the replica, not the router, says what is wrong with a request."""
    key = blake2b(repr((tenant, body.get("cache_salt") or "")).encode(), digest_size=16).digest()
    if "prompt" in body:
        return "".join(_digest(piece, key, DIGITS) for piece in _pieces(body["prompt"]))
    turns = _turns(body.get("messages") or body.get("input"))
    return "".join(_digest(turn, key, DIGITS if at else _ROOT_DIGITS) for at, turn in enumerate(turns))


def _pieces(prompt: object) -> Iterator[str]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]  # a batch goes where its first prompt does
    if isinstance(prompt, str | list):
        size = _PIECE_CHARACTERS if isinstance(prompt, str) else _PIECE_TOKENS
        for start in range(0, min(len(prompt), size * _MOST_PIECES), size):
            yield repr(prompt[start : start + size])


def _turns(messages: object) -> Iterator[str]:
    if isinstance(messages, str):
        yield messages
    elif isinstance(messages, list):
        for message in messages[:_MOST_PIECES]:
            if isinstance(message, dict) and message.get("role") not in ("system", "developer"):
                yield _text(message.get("content"))


def _text(content: object) -> str:
    """Only the words: clients move cache markers between turns, and switch between a string and a list of parts."""
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _digest(text: str, key: bytes, digits: int) -> str:
    return blake2b(text.encode(), key=key, digest_size=digits // 2).hexdigest()
