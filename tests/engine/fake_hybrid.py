"""A fake backend with windows and recurrent state, in every mix."""

import hashlib
import zlib
from itertools import pairwise

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout, CacheLayout, GroupLayout, blocks_for
from kvtide.contract.state import StateArray
from kvtide.contract.step import NO_BLOCK, Rows
from tests.engine.fake_heads import LAYOUT, LEVELS, HeadsBackend

_FULL, _STATE = GroupLayout(LAYOUT), (StateArray(3, 12, 16),)  # two blocks, the second with room to spare
_WINDOW, _NARROW = GroupLayout(LAYOUT, 40), GroupLayout(BlockLayout(1, 1, 4), 20)
MIXES = {
    "window": CacheLayout((_WINDOW,)),
    "window+state": CacheLayout((_WINDOW, _NARROW), _STATE),
    "full+window": CacheLayout((_FULL, _WINDOW, _NARROW)),
    "full+state": CacheLayout((_FULL,), _STATE),
    # This window's blocks are larger than those of the full layers.
    "full+window+state": CacheLayout((_FULL, GroupLayout(BlockLayout(3, 2, 4), 33)), (StateArray(5, 12, 16),)),
}


class HybridBackend(HeadsBackend):
    """A window's row and the state depend on all else that their token has read, and the logits on all of them."""

    def read_context(self, step):
        if self.layout.groups[0].window:
            histories, gates = np.stack([step.tokens, step.positions], axis=1).astype(np.uint32), None
        else:
            histories, gates = super().read_context(step)
        spans = [range(*ends) for ends in pairwise([0, *np.cumsum(step.token_counts)])]
        for group, rows in zip(self.layout.groups, [Rows(*step[2:3], *step[4:6]), *step.further_rows], strict=True):
            if group.window:
                self._slide(group, rows, spans, histories)
        if self.layout.state_arrays:
            self._recur(step.states, spans, histories)
        return histories, gates

    def _slide(self, group, rows, spans, histories):
        width = group.layout.block_bytes // 2 // BLOCK_TOKENS
        pool = self.pool.reshape(len(self.pool), -1)[:, : width * BLOCK_TOKENS].reshape(-1, BLOCK_TOKENS, width)
        tables = np.split(rows.block_tables, np.cumsum([blocks_for(count) for count in rows.row_counts]))
        for span, table, count in zip(spans, tables, rows.row_counts, strict=False):
            for row, at in enumerate(span, count - len(span)):
                entries, offsets = np.divmod(np.arange(max(0, row + 1 - group.window), row + 1), BLOCK_TOKENS)
                assert NO_BLOCK not in table[entries], "a block in the window is gone"
                assert rows.slots[at] == table[entries[-1]] * BLOCK_TOKENS + offsets[-1]
                pool[table[entries[-1]], offsets[-1]] = np.resize(_levels(histories[at]), width)
                seen = pool[table[entries], offsets]
                assert not np.isnan(seen).any(), "a row was read before it was written"
                histories[at, 0] = zlib.crc32(seen)

    def _recur(self, states, spans, histories):
        pool, sizes = self.pool.reshape(len(self.pool), -1), [size // 2 for size in self.layout.state.sizes]
        written = states.blocks[states.targets[states.targets >= 0]].ravel().tolist()
        assert len(set(written)) == len(written), "two states share a block"
        for span, source in zip(spans, states.sources, strict=True):
            state = np.zeros(sum(sizes), np.float16)
            if source >= 0:
                assert source in states.targets[span] or set(written).isdisjoint(states.blocks[source])
                state = np.concatenate([pool[at, :size] for at, size in zip(states.blocks[source], sizes, strict=True)])
                assert not np.isnan(state).any(), "a state was read before it was written"
            for at in span:
                histories[at, 0] = zlib.crc32(state, int(histories[at, 0]))
                state = np.resize(_levels(histories[at])[:13], len(state))
                if states.targets[at] >= 0:
                    parts = np.split(state, np.cumsum(sizes)[:-1])
                    for block, part in zip(states.blocks[states.targets[at]], parts, strict=True):
                        pool[block, : len(part)] = part


def _levels(history):
    return LEVELS[list(hashlib.md5(history).digest())]
