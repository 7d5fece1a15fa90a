"""How records and notes are named in a store. Only what has such a name is ever deleted."""

import re

from kvtide.kv.keys import KEY_BYTES
from kvtide.kv.tiers.base import MAX_NOTE_BYTES, TENANT_BYTES, Key

NAMESPACE = "kvtide-v1"  # a release that lays stores out differently takes another

_RECORD = re.compile(rf"([0-9a-f]{{{2 * KEY_BYTES}}})-([0-9a-f]{{{2 * TENANT_BYTES}}})\.kv")
_NOTE = re.compile(r"[a-z0-9-]{1,64}\.note")


def record_name(key: Key) -> str:
    return f"{key.digest.hex()}-{key.tenant.hex()}.kv"


def key_of(name: str) -> Key | None:
    match = _RECORD.fullmatch(name)
    return Key(bytes.fromhex(match[2]), bytes.fromhex(match[1])) if match else None


def note_name(name: str, size: int = 0) -> str:
    if not is_note(f"{name}.note") or size > MAX_NOTE_BYTES:
        raise ValueError(f"a note needs a name like [a-z0-9-]{{1,64}} and at most {MAX_NOTE_BYTES} bytes")
    return f"{name}.note"


def is_note(name: str) -> bool:
    return _NOTE.fullmatch(name) is not None
