"""A stored block: a header that binds it to its key and codec, then the payload. See docs/reference/storage.md."""

import struct
from typing import Literal

from xxhash import xxh3_64

from kvtide.kv.tiers.base import Bytes, Key

MAGIC = b"KVTIDE"
LABEL_BYTES = 8

_FIELDS = struct.Struct("<6sH8s16s16sQ")  # magic, version, tenant, digest, codec, payload size
_UNLABELLED, _LABELLED = _VERSIONS = 1, 2
_CODEC_AND_LABEL = struct.Struct(f"8s{LABEL_BYTES}s")  # in version 2, they share the codec's field
_CHECKSUM = struct.Struct("<Q")
HEADER_BYTES = _FIELDS.size + _CHECKSUM.size  # 64, so that an aligned record has an aligned payload

Cause = Literal["truncated", "foreign", "version", "checksum", "key", "codec"]


class RecordError(Exception):
    """The record must be treated as a miss. `cause` suits a metric's label."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def pack(key: Key, codec: str, payload: Bytes, label_id: bytes | None = None) -> tuple[bytes, Bytes]:
    """The record's parts: a header, and the payload itself. With a label, the codec's name has at most 8 bytes."""
    name = _CODEC_AND_LABEL.pack(codec.encode(), label_id) if label_id else codec.encode()
    fields = _FIELDS.pack(MAGIC, _LABELLED if label_id else _UNLABELLED, key.tenant, key.digest, name, len(payload))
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
    if version not in _VERSIONS:
        raise RecordError("version", f"it has version {version}, but this kvtide reads versions 1 and 2")
    if len(payload) < size:
        raise RecordError("truncated", f"it has {len(payload):,} of its {size:,} bytes")
    if view[_FIELDS.size : HEADER_BYTES] != _checksum(view[: _FIELDS.size], payload):
        raise RecordError("checksum", "its checksum does not match")
    if (tenant, digest) != key:
        raise RecordError("key", "it belongs to another key")
    if version == _LABELLED:
        stored_codec, _ = _CODEC_AND_LABEL.unpack(stored_codec)
    if codec is not None and stored_codec.rstrip(b"\0") != codec.encode():
        raise RecordError("codec", f"it was not written with the {codec} codec")
    return payload


def label_id_of(key: Key, header: bytes) -> bytes | None:
    """Without the checksum, which needs the payload. A damaged id is no other label's, so it names none."""
    if len(header) < HEADER_BYTES:
        return None
    *start, codec_and_label, _ = _FIELDS.unpack_from(header)
    return _CODEC_AND_LABEL.unpack(codec_and_label)[1] if start == [MAGIC, _LABELLED, *key] else None


def _checksum(fields: Bytes, payload: Bytes) -> bytes:
    state = xxh3_64(fields)
    state.update(payload)
    return _CHECKSUM.pack(state.intdigest())
