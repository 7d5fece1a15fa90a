"""What every tier promises."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from kvtide.contract.blocks import SavedBlock
from kvtide.kv.codecs.base import CodecSpec
from kvtide.support.errors import KvtideError

Bytes = bytes | bytearray | memoryview  # a view is flat, and of single bytes

TENANT_BYTES = 8
MAX_NOTE_BYTES = 2**20
_DELETE_RECORDS = 1000


class TierError(KvtideError):
    """A tier failed or timed out; a later call may succeed. The message names the tier and holds no credential."""


class TierRefusedError(TierError):
    """The server answered, and refused the credentials, has no such bucket or database, or is of a wrong kind."""


def tenant_id(tenant: str) -> bytes:
    """Stands for a tenant in stored names, which must not give an API key away."""
    return hashlib.blake2b(tenant.encode(errors="surrogatepass"), digest_size=TENANT_BYTES, person=b"tenant").digest()


class Key(NamedTuple):
    """Where a record is stored.

    `tenant` comes from `tenant_id`, and each one gets a fair share: leave salts out of it, or they would buy shares.
    `digest` has KEY_BYTES, and must cover all else that tells records apart: the model, the salt, a lossy codec.
    """

    tenant: bytes
    digest: bytes


class Item(NamedTuple):
    """A record to store, which is its `parts` joined. The tier keeps no reference to them."""

    key: Key
    parts: Sequence[Bytes]
    depth: int = 0  # how many blocks come before it in its chain
    parent: bytes | None = None  # the digest of the block just before it, which is then never evicted first
    uses: int = 1  # for a block that brings a history with it
    saved: SavedBlock | None = None  # in place of parts; only for a memory tier

    @property
    def size(self) -> int:
        return len(self.saved) if self.saved else sum(map(len, self.parts))


class Entry(NamedTuple):
    """A stored record. A tier that keeps no count of uses says 1."""

    key: Key
    size: int
    uses: int


class Usage(NamedTuple):
    num_records: int
    num_bytes: int


class Tier(Protocol):
    """Records by key: blocking, batched, thread-safe, and shareable between processes. It never looks inside one.

    A method that fails raises TierError and nothing else, within a timeout if it uses the network. The tier stays
    usable, and reconnects by itself. A batch that fails may be partly done, but no record is ever partly stored.
    """

    name: str  # its URL without credentials or options, for logs and metrics
    codec: CodecSpec  # what the URL asks the caller to encode blocks with
    capacity: int | None  # in bytes; None where a time to live bounds the tier instead
    parallelism: int  # how many calls of `get` at once it needs at least; S3 also fetches each batch in parallel
    is_durable: bool  # whether it outlives the process

    def contains(self, keys: Sequence[Key]) -> list[bool]:
        """Cheap, but only a forecast: `get` may still miss."""

    def get(self, keys: Sequence[Key], into: Sequence[memoryview] | None = None) -> list[memoryview | None]:
        """Each record, unchecked, or None. This does not count as a use.

        `into` offers a writable buffer for each key, which saves an allocation if the record fits. A tier may
        ignore it, so read only the returned views, and do not write to them.
        """

    def peek(self, keys: Sequence[Key], num_bytes: int) -> list[bytes | None]:
        """The first bytes of each record, or None. Ask only for records that are that long. This is no use either."""

    def put(self, items: Sequence[Item]) -> int:
        """Store or replace records, prefixes first, and return how many were evicted for room.

        The newcomers compete too, so one may be gone at once.
        """

    def touch(self, keys: Sequence[Key]) -> None:
        """Count one use of each stored key, and skip the others.

        Call it once for a request with its whole matched prefix, wherever the hit was, before putting its new
        blocks: a block ranks no higher than its parent.
        """

    def delete(self, keys: Sequence[Key]) -> None:
        """Absent keys are no error."""

    def entries(self) -> Iterator[Entry]:
        """Every record, in no order. Slow."""

    def usage(self) -> Usage:
        """What all processes have stored. It may be slow: S3 lists the prefix, at most once a minute."""

    def read_note(self, name: str) -> bytes | None:
        """A small named value, outside the cap and unchecked. Names match [a-z0-9-]{1,64}."""

    def write_note(self, name: str, data: bytes) -> None:
        """Replace a note atomically, with at most MAX_NOTE_BYTES."""

    def clear(self) -> int:
        """Delete kvtide's records and notes, and nothing else. Return the number of records."""

    def close(self) -> None:
        """Release connections and files, once no call is running."""


def delete_all(tier: Tier, keys: Sequence[Key]) -> None:
    """In batches, between which other processes get their turn."""
    for start in range(0, len(keys), _DELETE_RECORDS):
        tier.delete(keys[start : start + _DELETE_RECORDS])


def require_room(tier: Tier, items: Sequence[Item]) -> None:
    """A record above the cap would evict all others, and then itself."""
    largest = max((item.size for item in items), default=0)
    if tier.capacity is not None and largest > tier.capacity:
        raise TierError(f"tier {tier.name}: its size is less than one block of {largest:,} bytes; raise size=")
