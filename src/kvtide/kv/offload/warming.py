"""Loads blocks into the pool before they are asked for, while the engine has nothing else to do."""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.kv.blocks import BlockManager, Match
from kvtide.kv.keys import inexact
from kvtide.kv.offload.offloader import Offloader
from kvtide.kv.offload.popular import Chain, PopularPrefixes
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.offload.transfers.cost_model import STALL_SECONDS
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.kv.snapshots.places import weigh
from kvtide.kv.table import BlockTable, CacheOptions, Piece

SETTLE_SECONDS = 0.05  # a shorter lull is only a client on its way with the next request
SAVE_SECONDS = 10.0
_MAX_CONVERSATIONS = 256
_MIN_PROBABILITY = 0.3


@dataclass(slots=True)
class _Conversation:
    chain: Chain
    due: float | None = None  # fixed once it is known, because a forecast recedes as time passes
    lookups: list[Future[bool]] | None = None  # whether each tier has it


class Warmer:
    """After a start, the most reused prefixes go into empty blocks. Later, a conversation that is about to return
    may also take the place of cached blocks that promise less. All of it gives way to the first request.
    """

    def __init__(self, blocks: BlockManager, tiers: Offloader, snapshots: SnapshotLayout | None = None) -> None:
        self.table: BlockTable | None = None  # being loaded: a chain's rows, and then the snapshot at its end
        self._chain = Chain(b"", [])
        self._snapshots = snapshots
        self._has_rows = not snapshots or snapshots.has_table
        self._blocks = blocks
        self._tiers = tiers
        self._popular = PopularPrefixes(blocks.model)
        self._conversations: dict[bytes, _Conversation] = {}  # by the last key of the prompt, oldest first
        self._notes: deque[bytes] = deque()
        self._preloads: deque[Chain] = deque()
        self._cross_off: Callable[[], object] = lambda: None  # once the table's load has run to its end
        self._busy_at = -math.inf
        self._save_at = math.inf
        for reader in tiers.readers:
            if reader.connector.tier.is_durable:
                reader.workers.submit(partial(self._read_note, reader.connector))

    def remember(self, table: BlockTable, prompt_len: int, anchor: int | None = None) -> None:
        """Learn from a table that has finished, before it is released. It is warmed up to `anchor`, if it has one."""
        keys = table.keys()[: min(table.num_computed // BLOCK_TOKENS, table.num_common_blocks)]
        if anchor is not None:
            keys, prompt_len = keys[:anchor], anchor * BLOCK_TOKENS
        if not table.options.store or prompt_len < BLOCK_TOKENS:
            return
        now = self._busy_at = self._blocks.clock()
        if table.is_first_run and (
            reused := keys if table.is_warming else table.keys()[: blocks_for(table.reused_until)]
        ):
            self._popular.count(Chain(table.tenant, reused))
            self._save_at = min(self._save_at, now + SAVE_SECONDS)
        for key in keys:  # its earlier turns
            self._conversations.pop(key, None)
        self._conversations[keys[prompt_len // BLOCK_TOKENS - 1]] = _Conversation(Chain(table.tenant, keys))
        if len(self._conversations) > _MAX_CONVERSATIONS:
            del self._conversations[next(iter(self._conversations))]
        if now >= self._save_at:
            self._save()

    def give_way(self) -> None:
        """Keep what has arrived, and return the other blocks. The rest is loaded at the next idle moment."""
        if self.table:
            self._blocks.receive()
            self._blocks.release(self.table)
            if self.table.pieces:
                self._rate(self._chain)
            self.table = None

    def forget(self, tenant: bytes, *, for_good: bool) -> None:
        self.give_way()
        self._merge_notes()
        if for_good:
            self._popular.forget(tenant)
            self._save()
        self._preloads = deque(chain for chain in self._preloads if chain.tenant != tenant)
        self._conversations = {key: one for key, one in self._conversations.items() if one.chain.tenant != tenant}

    def step(self) -> float:
        """Use an idle moment. Return when to be called again, if no transfer has ended by then."""
        now = self._blocks.clock()
        if now >= self._save_at:
            self._save()
        if self.table:
            is_stalled = any(connector.cost.is_stalled for connector in self._tiers.connectors)
            if self._tiers.brings_next_block(self.table) and not is_stalled:
                return now + STALL_SECONDS
            were_rows = not self.table.pieces
            self.give_way()
            if were_rows and self._start_snapshot(self._chain):
                return now
            self._cross_off()
        if now < self._busy_at + SETTLE_SECONDS:
            return self._busy_at + SETTLE_SECONDS
        self._merge_notes()
        while self._preloads:
            if self._start(self._preloads[0]):
                self._cross_off = self._preloads.popleft
                return now
            self._preloads.popleft()
        return min(self._warm_a_conversation(now), self._save_at)

    def close(self) -> None:
        self.give_way()
        if self._save_at < math.inf:
            self._save()

    def _warm_a_conversation(self, now: float) -> float:
        away = {key: one for key, one in self._conversations.items() if self._blocks.find(key) is None}
        for key, one in away.items():
            if one.due is None and (expected := self._expected_at(key)) is not None:
                slowest = max(connector.cost.seconds_for(len(one.chain.keys)) for connector in self._tiers.connectors)
                one.due = expected - 2 * slowest
        for due, key in sorted((one.due, key) for key, one in away.items() if one.due is not None):
            if due > now:
                return due
            if self._expected_at(key) is None:
                away[key].due = None
            elif self._try_to_start(key, away[key]):
                # Once for each turn, so that two cannot keep displacing each other.
                self._cross_off = partial(self._conversations.pop, key, None)
                return now
        return math.inf

    def _try_to_start(self, key: bytes, one: _Conversation) -> bool:
        """Nothing is evicted for a conversation until a tier has said that it holds it."""
        table = BlockTable.for_warming(one.chain.tenant, one.chain.keys)
        rows = map(table.piece, range(len(self._match(one.chain).blocks), len(one.chain.keys)))
        missing = [*(rows if self._has_rows else ()), *self._missing_pieces(one.chain)]
        if one.lookups is None:
            one.lookups = [reader.has(one.chain.tenant, missing[:1] + missing[-1:]) for reader in self._tiers.readers]
        if not any(lookup.done() and lookup.result() for lookup in one.lookups):
            return False
        self._blocks.make_room(key, one.chain.tenant, len(missing))
        return self._start(one.chain)

    def _match(self, chain: Chain) -> Match:
        return self._blocks.match(BlockTable.for_warming(chain.tenant, chain.keys), len(chain.keys) * BLOCK_TOKENS)

    def _expected_at(self, key: bytes) -> float | None:
        forecasts = filter(None, map(self._blocks.policy.expected_return, (key, inexact(key))))
        return next((forecast.at for forecast in forecasts if forecast.probability >= _MIN_PROBABILITY), None)

    def _start(self, chain: Chain) -> bool:
        """Begin to load as much of a chain as the empty blocks can hold."""
        if not any(connector.reads.allows_calls for connector in self._tiers.connectors):
            return False
        match, self._chain = self._match(chain), chain
        if len(match.blocks) == len(chain.keys) or not self._has_rows:
            return self._start_snapshot(chain)
        keys = chain.keys[: len(match.blocks) + max(0, self._blocks.num_empty - len(self._missing_pieces(chain)))]
        if len(keys) == len(match.blocks) or (self._snapshots and len(keys) < len(chain.keys)):
            return False
        self.table = BlockTable.for_warming(chain.tenant, keys)
        self._blocks.admit(self.table, match._replace(limit=len(self.table.tokens)))
        return True

    def _start_snapshot(self, chain: Chain) -> bool:
        missing = self._missing_pieces(chain)
        if not 0 < len(missing) <= self._blocks.num_empty or (
            self._has_rows and self._blocks.find(chain.keys[-1]) is None
        ):
            return False
        self.table = self._blocks.load(missing, chain.tenant, CacheOptions(), is_warming=True)
        return True

    def _missing_pieces(self, chain: Chain) -> list[Piece]:
        pieces = self._snapshots.pieces(chain.keys.__getitem__, len(chain.keys)) if self._snapshots else ()
        return [piece for piece in pieces if self._blocks.find(piece.key) is None]

    def _rate(self, chain: Chain) -> None:
        assert self._snapshots
        boundary, kind = len(chain.keys), self._blocks.policy.history.kinds_of(chain.keys)[-1]
        keys = [piece.key for piece in self._snapshots.pieces(chain.keys.__getitem__, boundary)]
        weight = weigh({boundary: "turn"}, {boundary: len(keys)})[boundary]
        self._blocks.rate(keys, chain.keys[-1] if self._has_rows else b"", kind, weight)

    def _read_note(self, connector: Connector) -> None:
        with connector.reads.guard(is_light=True):
            if note := connector.tier.read_note(self._popular.note_name):
                self._notes.append(note)
                self._tiers.wake()

    def _merge_notes(self) -> None:
        while self._notes:
            self._preloads += self._popular.merge_note(self._notes.popleft())

    def _save(self) -> None:
        self._save_at = math.inf
        self._merge_notes()  # or a server that has never been idle would overwrite what it has not read
        note = self._popular.to_note()
        for writer in self._tiers.writers:
            if writer.connector.tier.is_durable and writer.connector.writes.is_healthy:
                writer.workers.submit(partial(self._write_note, writer.connector, note))

    def _write_note(self, connector: Connector, note: bytes) -> None:
        with connector.writes.guard(is_light=True):
            connector.tier.write_note(self._popular.note_name, note)
