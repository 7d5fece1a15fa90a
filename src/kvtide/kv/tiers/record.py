"""A stored block: a header that binds it to its key and codec, then the payload. See docs/reference/storage.md."""

import struct
from typing import Literal

from xxhash import xxh3_64

from kvtide.kv.tiers.base import Bytes, Key

MAGIC = b"KVTIDE"
VERSION = 1

_FIELDS = struct.Struct("<6sH8s16s16sQ")  # magic, version, tenant, digest, codec, payload size
_CHECKSUM = struct.Struct("<Q")
HEADER_BYTES = _FIELDS.size + _CHECKSUM.size  # 64, so that an aligned record has an aligned payload

Cause = Literal["truncated", "foreign", "version", "checksum", "key", "codec"]


class RecordError(Exception):
    """The record must be treated as a miss. `cause` suits a metric's label."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def pack(key: Key, codec: str, payload: Bytes) -> tuple[bytes, Bytes]:
    """The record's parts: a header, and the payload itself."""
    fields = _FIELDS.pack(MAGIC, VERSION, key.tenant, key.digest, codec.encode(), len(payload))
    return fields + _checksum(fields, payload), payload


def unpack(key: Key, codec: str | None, record: Bytes) -> memoryview:
    """A view of the payload, if the record is whole and was packed for this key and codec (None for any)."""
    view = memoryview(record)
    if len(view) < HEADER_BYTES:
        raise RecordError("truncated", f"it has only {len(view)} bytes")
    magic, version, tenant, digest, stored_codec, size = _FIELDS.unpack_from(view)
    payload = view[HEADER_BYTES:]
    if magic != MAGIC:
        raise RecordError("foreign", "it is not a kvtide record")
    if version != VERSION:
        raise RecordError("version", f"it has version {version}, but this kvtide reads version {VERSION}")
    if len(payload) < size:
        raise RecordError("truncated", f"it has {len(payload):,} of its {size:,} bytes")
    if view[_FIELDS.size : HEADER_BYTES] != _checksum(view[: _FIELDS.size], payload):
        raise RecordError("checksum", "its checksum does not match")
    if (tenant, digest) != key:
        raise RecordError("key", "it belongs to another key")
    if codec is not None and stored_codec.rstrip(b"\0") != codec.encode():
        raise RecordError("codec", f"it was not written with the {codec} codec")
    return payload


def _checksum(fields: Bytes, payload: Bytes) -> bytes:
    state = xxh3_64(fields)
    state.update(payload)
    return _CHECKSUM.pack(state.intdigest())
