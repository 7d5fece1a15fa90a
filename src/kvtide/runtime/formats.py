"""The formats in which a model's blocks have been stored. A key does not show its format, so each tier keeps a list."""

import json
import logging
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from kvtide.kv.tiers.base import Tier, TierError

_VERSION = 1
_MAX_FORMATS = 16

logger = logging.getLogger(__name__)


class Format(NamedTuple):
    model: str  # as in BlockManager
    codec: str  # its identity
    # As the user would ask for it:
    kv_cache_dtype: str
    quantization: str
    codec_name: str

    def differences(self, ours: "Format") -> str:
        names = "--kv-cache-dtype ", "--quantization ", "codec="
        pairs = zip(names, self[2:], ours[2:], strict=True)
        found = [f"{name}{stored}, not {wanted}" for name, stored, wanted in pairs if stored != wanted]
        return " and ".join(found) or "other channel statistics, another quality or another calibration"


class FormatList(NamedTuple):
    """One tier's, for one set of weights. Its methods block."""

    tier: Tier
    weights_digest: str
    ours: Format

    def others(self) -> list[Format]:
        return [other for other in self._read() if other[:2] != self.ours[:2]]

    def record(self) -> None:
        for last in self._read()[:1]:
            # Replicas that each made their own calibration would otherwise just never hit each other's blocks.
            if last[2:] == self.ours[2:] and last != self.ours:
                logger.warning("tier %s was last used with %s", self.tier.name, last.differences(self.ours))
        with suppress(TierError):
            self.tier.write_note(self._name, json.dumps([self.ours, *self.others()][:_MAX_FORMATS]).encode())

    def _read(self) -> list[Format]:
        """The latest first. A damaged list has none."""
        with suppress(TierError, ValueError, TypeError):
            return [Format(*map(str, entry)) for entry in json.loads(self.tier.read_note(self._name) or b"[]")]
        return []

    @property
    def _name(self) -> str:
        return f"formats{_VERSION}-{xxh3_128_hexdigest(self.weights_digest.encode())}"
