"""Finds the furthest snapshot of a prompt, in the pool or in a tier. It changes nothing, so any thread may ask."""

from collections.abc import Sequence
from typing import NamedTuple

from kvtide.kv.blocks import BlockManager
from kvtide.kv.groups.base import Allocation
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.kv.table import Piece

_PROBES = 16  # in one call to a tier
_MAX_BLOCKS_BACK = 512  # from the end of the stored rows: twice the longest interval


class Stored(NamedTuple):
    """What a tier can add to the pool's part of a prompt, in blocks."""

    num_rows: int  # the first group's rows reach this far
    boundary: int  # of the furthest whole snapshot within them; 0 if there is none


class Finder:
    def __init__(self, layout: SnapshotLayout, blocks: BlockManager, allocation: Allocation) -> None:
        self._layout, self._blocks, self._allocation = layout, blocks, allocation

    def pieces(self, boundary: int) -> list[Piece]:
        return list(self._layout.pieces(self._allocation.key_at, boundary))

    def find(self, piece: Piece) -> int | None:
        return self._blocks.find(piece.key, exact=self._allocation.whole.options.exact)

    def in_pool(self, most: int) -> int:
        """The furthest boundary, up to `most`, of which the pool has the whole snapshot."""
        pieces, key_at = self._layout.pieces, self._allocation.key_at
        while lost := next((piece for piece in pieces(key_at, most) if self.find(piece) is None), None):
            most = lost.depth
        return most

    def in_tier(self, connector: Connector, least: int, num_rows: int, most: int) -> Stored:
        """Beyond `least` and up to `most`, if the pool has `num_rows` blocks of rows. It blocks, and may raise."""
        boundary = num_rows = self._find_last_row(connector, num_rows, most)
        least = max(least, boundary - _MAX_BLOCKS_BACK)
        while boundary > least:
            candidates = range(boundary, max(least, boundary - _PROBES), -1)
            latest = [next(self._layout.pieces(self._allocation.key_at, at), None) for at in candidates]
            lost = self._missing(connector, [piece for piece in latest if piece])
            boundary = next((at for at, piece in zip(candidates, latest, strict=True) if piece not in lost), 0)
            if not boundary:
                boundary = candidates.stop
            elif lost := self._missing(connector, self.pieces(boundary)):
                boundary = lost[0].depth
            else:
                return Stored(num_rows, boundary)
        return Stored(num_rows, 0)

    def _find_last_row(self, connector: Connector, had: int, most: int) -> int:
        """A few samples are enough, since tiers evict tails first."""
        while had < most:
            ends = range(most, had, (had - most) // _PROBES)
            rows = [self._layout.piece(self._allocation.key_at(end - 1), 0, end - 1) for end in ends]
            lost = {piece.depth + 1 for piece in self._missing(connector, rows)}
            had = max(set(ends) - lost, default=had)
            most = min((end - 1 for end in lost if end > had), default=had)
        return had

    def _missing(self, connector: Connector, pieces: Sequence[Piece]) -> list[Piece]:
        absent = [piece for piece in pieces if self.find(piece) is None]
        found = connector.contains(self._allocation.whole.tenant, absent)
        return [piece for piece, is_there in zip(absent, found, strict=True) if not is_there]
