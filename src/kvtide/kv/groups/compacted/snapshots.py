"""Finds compacted state again, in the pool or in a tier.

Packed blocks are cached and stored as any others are. What is added here is their packing, under a key that names the
tokens up to its boundary. The blocks' keys derive from the packing's own bytes, because two machines may round a score
differently, and blocks that were packed by one choice of rows must never be read by another.
"""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from kvtide.kv.blocks import BlockManager
from kvtide.kv.keys import derived_key
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.offload.transfers.cost_model import Wait
from kvtide.kv.retention.base import Schedule
from kvtide.kv.retention.packing import Packing
from kvtide.kv.table import BlockTable
from kvtide.kv.tiers import record
from kvtide.kv.tiers.base import Item

_RECORD_KIND = "packing"


class Snapshot(NamedTuple):
    key: bytes  # `inexact` if it descends from a lossily stored block
    packing: Packing
    block_keys: list[bytes]

    @classmethod
    def of(cls, key: bytes, packing: Packing) -> Self:
        base = derived_key(key, packing.to_bytes())
        return cls(key, packing, [derived_key(base, b"%d" % index) for index in range(packing.schedule.num_packed)])


@dataclass(slots=True)
class Search:
    """The tiers' answers to one sequence."""

    wait: Wait
    answers: list[tuple[Connector, Future[Snapshot | None]]]

    def patience(self) -> float:
        """For how much longer it pays to wait. Not positive once all have answered."""
        silent = [connector for connector, answer in self.answers if not answer.done()]
        return max((self.wait.patience(connector.cost, False, 1) for connector in silent), default=0)

    def found(self) -> list[Snapshot]:
        return [snapshot for _, answer in self.answers if answer.done() and (snapshot := answer.result())]


class Snapshots:
    """A packing is stored as it is in every tier. Blocks that come from a lossy one are inexact, as any others are."""

    def __init__(self, blocks: BlockManager, num_heads: int) -> None:
        self._blocks = blocks
        self._num_heads = num_heads
        self._known: dict[bytes, Snapshot] = {}
        self._purge_at = 0
        tiers = blocks.tiers
        self._readers = [reader for reader in tiers.readers if reader.connector.takes_compacted] if tiers else []
        self._writers = [writer for writer in tiers.writers if writer.connector.takes_compacted] if tiers else []

    def in_pool(self, keys: list[bytes], *, exact: bool) -> Snapshot | None:
        """The first of these that is whole."""
        return next((one for one in map(self._known.get, keys) if one and self._is_whole(one, exact=exact)), None)

    def keep(self, snapshot: Snapshot, table: BlockTable) -> None:
        """The table has published the snapshot's blocks."""
        if len(self._known) >= self._purge_at:
            self._known = {key: other for key, other in self._known.items() if self._is_whole(other)}
            self._purge_at = len(self._known) * 5 // 4 + 1
        self._known[snapshot.key] = snapshot
        for writer in self._writers if table.options.store else ():
            if writer.connector.is_lossy or not table.lossy_until:  # or it would not get the blocks
                writer.call(partial(_store, writer.connector, table.tenant, snapshot))

    def search(self, table: BlockTable, keys: list[bytes], schedule: Schedule, stake: float) -> Search:
        """Ask each tier for the first of `keys` that it has. Without it, computing would take `stake` seconds."""
        readers = [reader for reader in self._readers if keys and reader.is_answering]
        answers = [
            (one.connector, one.call(partial(self._fetch, one.connector, table.tenant, keys, schedule)))
            for one in readers
            if not (one.connector.is_lossy and table.options.exact)
        ]
        return Search(Wait(self._blocks.clock(), stake), answers)

    def _is_whole(self, snapshot: Snapshot, *, exact: bool = False) -> bool:
        return all(self._blocks.find(key, exact=exact) is not None for key in reversed(snapshot.block_keys))

    def _fetch(self, connector: Connector, tenant: bytes, keys: list[bytes], schedule: Schedule) -> Snapshot | None:
        with connector.reads.guard(is_light=True):
            names = [connector.key(tenant, key) for key in keys]
            for key, name, is_there in zip(keys, names, connector.tier.contains(names), strict=True):
                if not is_there or (data := connector.tier.get([name])[0]) is None:
                    continue
                try:
                    packing = Packing.from_bytes(schedule, self._num_heads, record.unpack(name, _RECORD_KIND, data))
                except (record.RecordError, ValueError):
                    connector.count("damaged")
                    connector.tier.delete([name])
                    continue
                snapshot = Snapshot.of(key, packing)
                if connector.tier.contains([connector.key(tenant, snapshot.block_keys[-1])])[
                    0
                ]:  # tails are evicted first
                    return snapshot
        return None


def _store(connector: Connector, tenant: bytes, snapshot: Snapshot) -> None:
    if connector.writes.allows_calls:
        with connector.writes.guard(is_light=True):
            name = connector.key(tenant, snapshot.key)
            # One that is there may be another machine's, whose blocks are gone.
            connector.count(
                "evicted",
                connector.tier.put([Item(name, connector.pack(name, _RECORD_KIND, snapshot.packing.to_bytes()))]),
            )
            connector.tier.touch([name])
