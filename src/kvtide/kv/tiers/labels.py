"""Which model and format a record is of. Its key cannot tell, so its header names a note that does."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from kvtide.kv.tiers.base import Tier
from kvtide.kv.tiers.record import LABEL_BYTES

_VERSION = 1


@dataclass(frozen=True)
class Label:
    """Its note is named by its contents: servers never overwrite each other's, and a damaged one is noticed."""

    model: str
    format: str  # NAME=VALUE pairs, with commas between

    @cached_property
    def id(self) -> bytes:
        return hashlib.blake2b(self._to_note(), digest_size=LABEL_BYTES, person=b"label").digest()

    def write(self, tier: Tier) -> None:
        tier.write_note(_note_name(self.id), self._to_note())

    def _to_note(self) -> bytes:
        return json.dumps({"model": self.model, "format": self.format}).encode()


def read_label(tier: Tier, label_id: bytes) -> Label | None:
    """None if its note is missing or damaged."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        fields = json.loads(tier.read_note(_note_name(label_id)) or b"")
        if (label := Label(str(fields["model"]), str(fields["format"]))).id == label_id:
            return label
    return None


def _note_name(label_id: bytes) -> str:
    return f"label{_VERSION}-{label_id.hex()}"
