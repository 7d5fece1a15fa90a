"""What a memory or disk tier holds, and what it evicts next. redis.lua follows the same rules.

A tier's clock counts the bytes written to it, so the rules have no constant that depends on the traffic's pace.

    rank = clock at the last use + capacity * log2(uses) - depth, and below its parent's when it is written

The lowest rank goes first, among the tenants that hold more than an equal share.
"""

import math
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence

from kvtide.kv.tiers.base import Entry, Item, Key, Usage

MAX_USES = 16  # so that a former favourite leaves within five turnovers
IDLE_TENANT_SECONDS = 86400  # then its share lapses, or a retired API key would hold one for ever

_SCHEMA = """
CREATE TABLE IF NOT EXISTS clock AS SELECT 0 AS now;
CREATE TABLE IF NOT EXISTS tenants (tenant BLOB PRIMARY KEY, records INT, bytes INT, seen REAL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS records (
    tenant BLOB, digest BLOB, size INT, uses INT, depth INT, rank INT, PRIMARY KEY (digest, tenant)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_rank ON records (tenant, rank);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON records BEGIN
    INSERT OR IGNORE INTO tenants VALUES (new.tenant, 0, 0, 0);
    UPDATE tenants SET records = records + 1, bytes = bytes + new.size WHERE tenant = new.tenant;
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON records BEGIN
    UPDATE tenants SET records = records - 1, bytes = bytes - old.size WHERE tenant = old.tenant;
    DELETE FROM tenants WHERE tenant = old.tenant AND records = 0;
END;
"""
_KEY = "tenant = ? AND digest = ?"
_VICTIM = """
SELECT tenant, digest FROM (SELECT tenant AS owner FROM tenants WHERE seen < :idle OR
    bytes > :capacity / (SELECT max(count(*), 1) FROM tenants WHERE seen >= :idle))
CROSS JOIN records ON tenant = owner AND digest =
    (SELECT digest FROM records WHERE tenant = owner ORDER BY rank LIMIT 1)
ORDER BY rank LIMIT 1
"""


class Index:
    """The caller serializes calls, and commits them."""

    def __init__(self, database: sqlite3.Connection, capacity: int) -> None:
        self._sql = database.execute
        self._capacity = capacity
        database.executescript(_SCHEMA)

    def admit(self, items: Sequence[Item]) -> list[Key]:
        """Enter the items, and strike out and return whatever must go for the cap to hold."""
        for item in items:
            uses, old_rank = self._sql(f"SELECT uses, rank FROM records WHERE {_KEY}", item.key).fetchone() or (1, 0)
            uses = max(uses, item.uses)
            rank = max(old_rank, self._tick(item.size) + self._bonus(uses) - item.depth)
            if parent := self._sql(f"SELECT rank FROM records WHERE {_KEY}", (item.key.tenant, item.parent)).fetchone():
                rank = min(rank, parent[0] - 1)
            elif item.parent:  # as if written with its chain's head, or a long chain's tail would evict that
                rank -= item.depth * item.size
            self._enter(Entry(item.key, item.size, uses), item.depth, rank)
        self._see(item.key for item in items)
        return self.shrink(self._capacity)

    def shrink(self, num_bytes: int) -> list[Key]:
        """Strike out and return the records that must go for at most this much to stay."""
        victims: list[Key] = []
        limits = {"idle": time.time() - IDLE_TENANT_SECONDS, "capacity": num_bytes}
        while self.usage().num_bytes > num_bytes:
            victims.append(Key(*self._sql(_VICTIM, limits).fetchone()))
            self.remove(victims[-1:])
        return victims

    def touch(self, keys: Sequence[Key]) -> None:
        now = self._tick(len(keys))  # enough to put this chain's tail above the head of the one before
        for key in keys:
            for uses, depth in self._sql(f"SELECT uses + 1, depth FROM records WHERE {_KEY}", key).fetchall():
                rank = now + self._bonus(uses) - depth
                self._sql(f"UPDATE records SET uses = ?, rank = ? WHERE {_KEY}", (uses, rank, *key))
        self._see(keys)

    def remove(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._sql(f"DELETE FROM records WHERE {_KEY}", key)

    def reconcile(self, first_byte: int, sizes: Mapping[Key, int]) -> None:
        """Given all that really is stored under digests with this first byte, mend the books. Strays rank lowest."""
        bounds = bytes([first_byte]), bytes([first_byte]).ljust(64, b"\xff")
        rows = self._sql("SELECT tenant, digest, size FROM records WHERE digest BETWEEN ? AND ?", bounds)
        known = {Key(tenant, digest): size for tenant, digest, size in rows}
        self.remove(known.keys() - sizes.keys())
        for key, size in sizes.items() - known.items():
            self._enter(Entry(key, size, 1), depth=0, rank=0)

    def entries(self) -> list[Entry]:
        rows = self._sql("SELECT tenant, digest, size, uses FROM records")
        return [Entry(Key(tenant, digest), size, uses) for tenant, digest, size, uses in rows]

    def usage(self) -> Usage:
        return Usage(*map(int, self._sql("SELECT total(records), total(bytes) FROM tenants").fetchone()))

    def is_sound(self) -> bool:
        """Reads every row."""
        counted = self._sql("SELECT tenant, count(*), sum(size) FROM records NOT INDEXED GROUP BY tenant")
        return set(counted) == set(self._sql("SELECT tenant, records, bytes FROM tenants")) and (
            self._sql("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
        )

    def _enter(self, entry: Entry, depth: int, rank: int) -> None:
        self.remove([entry.key])
        self._sql("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", (*entry.key, entry.size, entry.uses, depth, rank))

    def _tick(self, amount: int) -> int:
        self._sql("UPDATE clock SET now = now + ?", (amount,))
        return int(self._sql("SELECT now FROM clock").fetchone()[0])

    def _bonus(self, uses: int) -> int:
        return int(self._capacity * math.log2(min(uses, MAX_USES)))

    def _see(self, keys: Iterable[Key]) -> None:
        for tenant in {key.tenant for key in keys}:
            self._sql("UPDATE tenants SET seen = ? WHERE tenant = ?", (time.time(), tenant))
