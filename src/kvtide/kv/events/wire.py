"""A batch of events in MessagePack, as vLLM has written it since 0.24: an array, with a map for each event."""

from collections.abc import Iterable

import msgpack

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.events.tracker import BlockRemoved, BlockStored, Event

# To routers, "GPU" is the memory that the model computes from, whatever the device.
_PLACE = {"medium": "GPU", "group_idx": 0}


def encode(timestamp: float, events: Iterable[Event], rank: int) -> bytes:
    # A salt may hold half a surrogate pair, which is no UTF-8.
    return bytes(msgpack.packb([timestamp, [*map(_fields, events)], rank], unicode_errors="replace"))


def _fields(event: Event) -> dict[str, object]:
    if isinstance(event, BlockStored):
        return {
            "type": "BlockStored",
            "block_hashes": [*map(_hash, event.keys)],
            "parent_block_hash": _hash(event.parent) if event.parent else None,
            "token_ids": event.tokens,
            "block_size": BLOCK_TOKENS,
            "lora_id": None,
            "lora_name": None,
            "extra_keys": [[event.salt] if event.salt else None] + [None] * (len(event.keys) - 1),
            "kv_cache_spec_kind": "full_attention",
            **_PLACE,
        }
    if isinstance(event, BlockRemoved):
        return {"type": "BlockRemoved", "block_hashes": [*map(_hash, event.keys)], **_PLACE}
    return {"type": "AllBlocksCleared"}


def _hash(key: bytes) -> int:
    # MessagePack shortens a small integer, and llm-d's decoder takes only those of 64 bits.
    return int.from_bytes(key[-8:]) | 1 << 63
