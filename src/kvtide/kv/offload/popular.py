"""The prefixes that requests have reused most, and the note that carries them across a restart."""

import struct
from typing import NamedTuple

from kvtide.kv.keys import KEY_BYTES, root_key
from kvtide.kv.tiers import record
from kvtide.kv.tiers.base import MAX_NOTE_BYTES, TENANT_BYTES, Key

_MAX_PREFIXES = 256
_FORMAT = "prefixes-1"  # stands where a block's record has its codec
_PREFIX = struct.Struct(f"<{TENANT_BYTES}sfI")  # tenant, uses, number of keys; the keys follow


class Chain(NamedTuple):
    tenant: bytes
    keys: list[bytes]


class PopularPrefixes:
    def __init__(self, model: str) -> None:
        self._key = Key(bytes(TENANT_BYTES), root_key(model))
        self.note_name = f"hot-{self._key.digest.hex()}"
        self._prefixes: dict[bytes, tuple[float, Chain]] = {}  # by last key, the latest last

    def count(self, chain: Chain, uses: float = 1) -> None:
        earlier, _ = self._prefixes.pop(chain.keys[-1], (0, chain))
        self._prefixes[chain.keys[-1]] = earlier + uses, chain
        if len(self._prefixes) > _MAX_PREFIXES:  # halving lets newcomers catch up with former favourites
            kept = self._ranked()[: _MAX_PREFIXES // 2]
            self._prefixes = {other.keys[-1]: (count / 2, other) for count, other in reversed(kept)}

    def forget(self, tenant: bytes) -> None:
        self._prefixes = {key: entry for key, entry in self._prefixes.items() if entry[1].tenant != tenant}

    def to_note(self) -> bytes:
        payload = bytearray()
        for uses, (tenant, keys) in self._ranked():
            entry = _PREFIX.pack(tenant, uses, len(keys)) + b"".join(keys)
            if record.HEADER_BYTES + len(payload) + len(entry) <= MAX_NOTE_BYTES:
                payload += entry
        return b"".join(record.pack(self._key, _FORMAT, payload))

    def merge_note(self, note: bytes) -> list[Chain]:
        """Count a note's prefixes at half their worth, and return them, most used first. A damaged note has none."""
        found = []
        try:
            rest = record.unpack(self._key, _FORMAT, note)
            while rest:
                tenant, uses, num_keys = _PREFIX.unpack_from(rest)
                keys = struct.iter_unpack(f"{KEY_BYTES}s", rest[_PREFIX.size :][: num_keys * KEY_BYTES])
                if chain := [key for (key,) in keys]:
                    found.append((Chain(tenant, chain), uses / 2))
                rest = rest[_PREFIX.size + num_keys * KEY_BYTES :]
        except (record.RecordError, struct.error):
            return []
        for prefix, uses in reversed(found):
            self.count(prefix, uses)
        return [prefix for prefix, _ in found]

    def _ranked(self) -> list[tuple[float, Chain]]:
        return sorted(self._prefixes.values(), key=lambda entry: entry[0])[::-1]
