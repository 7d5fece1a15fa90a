"""A memory tier whose blocks the backend keeps, and copies by itself. The tier holds only claims on them.

No thread of ours touches such a block's bytes, so there is nothing to encode or to check, and a load is done as soon
as the backend has been told. It orders its copies with its steps.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

from kvtide.kv.codecs.base import Block
from kvtide.kv.offload.transfers.connector import BATCH_BLOCKS
from kvtide.kv.offload.transfers.load import Load
from kvtide.kv.offload.transfers.reader import Reader
from kvtide.kv.offload.transfers.writer import Write, Writer
from kvtide.kv.tiers.base import Claim, Item

# Beyond the tier's size: a batch on its way in, one that has left the pool before its turn, and evicted blocks that
# are still to be loaded.
SPARE_BLOCKS = 3 * BATCH_BLOCKS


class Vault:
    """Stands in for the tier's codec. `keep` starts to copy a block of the pool, unless there is no room."""

    min_batch = BATCH_BLOCKS
    max_payload_bytes = 0

    def __init__(self, name: str, keep: Callable[[int], Claim | None]) -> None:
        self.name, self.keep = name, keep
        self.is_lossless = name == "raw"
        self.identity = name if self.is_lossless else f"{name} on the device"

    def encode(self, blocks: Sequence[Block], indices: Sequence[int]) -> list[memoryview]:
        raise TypeError("the backend encodes a vault's blocks")

    def decode(self, payloads: Sequence[memoryview], indices: Sequence[int]) -> list[Block | None]:
        raise TypeError("the backend decodes a vault's blocks")


class VaultWriter(Writer):
    def _copy_out(self, block: int) -> Block | None:
        return cast(Any, cast(Vault, self.connector.codec).keep(block))  # type: ignore[no-any-return]

    def _pack(self, writes: list[Write]) -> list[Item]:
        items = []
        for write in writes:
            with self._lock:
                claim = write.copy
                if write.block is not None:
                    claim = self._copy_out(write.block)
                    if claim is None:
                        self.connector.count("dropped")
                    else:
                        self._leave_pool(write)
            if claim is not None:
                items.append(self._item(write, [cast(Any, claim)]))
        return items


class VaultReader(Reader):
    def _install(self, load: Load, records: dict[int, memoryview]) -> list[int]:
        for index, claim in records.items():
            load.install(index, cast(Block, claim), self.connector)  # which hands it to the backend's `write_block`
        return []
