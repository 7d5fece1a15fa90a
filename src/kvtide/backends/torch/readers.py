"""The part of a batch that is for tokens under a read budget. Each such token is a reader.

A reader attends as a sequence of one token with page lists would, and the device fills those lists in each layer.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.torch.batch import (
    READER,
    SEQUENCE,
    SPAN_ROWS,
    Batch,
    Budgeted,
    Readers,
    Tiling,
    ragged,
    split_rows,
    starts_of,
)
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.sketches import LATEST_PAGES
from kvtide.contract.step import Ints, Step


class Reading:
    """What a step with read budgets reads of the first group's block tables."""

    def __init__(self, step: Step, find_stale: Callable[[Ints, Ints], Ints]) -> None:
        """`find_stale` is given the tables and the entries that need a sketch, and returns those to sketch now."""
        assert step.read_budgets
        self._step, counts, budgets = step, step.token_counts, step.read_budgets.pages
        owners, places = ragged(counts)
        rows, widths = (step.row_counts - counts)[owners] + places, -(-step.row_counts // BLOCK_TOKENS)
        tokens = np.flatnonzero(budgets)
        self._readers = readers = np.zeros(len(tokens), READER)
        readers["token"], readers["sequence"], readers["row"] = tokens, owners[tokens], rows[tokens]
        readers["budget"], readers["first_block"] = budgets[tokens], starts_of(widths)[owners[tokens]]
        num_pages = readers["row"] // BLOCK_TOKENS + 1
        if not ((readers["budget"] > LATEST_PAGES + 1) & (readers["budget"] < num_pages)).all():
            raise ValueError("a read budget leaves its token nothing to choose")

        # For each sequence: its tokens up to the last that reads all, and the pages that any or every reader may skip.
        self._num_whole, any_skips, self._all_skip = np.zeros_like(counts), np.zeros_like(counts), widths.copy()
        np.maximum.at(self._num_whole, owners[budgets == 0], places[budgets == 0] + 1)
        np.maximum.at(any_skips, readers["sequence"], num_pages - LATEST_PAGES)
        np.minimum.at(self._all_skip, readers["sequence"], num_pages - LATEST_PAGES)
        self._owners, self._places = ragged(widths)
        is_candidate = (self._places > 0) & (self._places < any_skips[self._owners])
        self.stale = find_stale(step.block_tables, np.flatnonzero(is_candidate).astype(np.int32))

    @property
    def is_optional(self) -> NDArray[np.bool_]:
        """For each entry: whether its pages are read only if they are chosen."""
        ends = self._all_skip * (self._num_whole == 0)
        is_optional: NDArray[np.bool_] = (self._places > 0) & (self._places < ends[self._owners])
        is_optional[self.stale] = False
        return is_optional

    def add_to(self, batch: Batch[Ints], tiling: Tiling) -> Batch[Ints]:
        step, group, start = self._step, batch.groups[0], len(batch.tables)
        stale = np.stack([each[self.stale] for each in (self._owners, self._places, step.block_tables)], axis=1)
        readers = self._readers.copy()
        readers["first_block"] += start + stale.size
        budgeted = Budgeted(
            np.array([start, len(stale)], np.int32),
            split_rows(group.sequences.view(SEQUENCE), self._num_whole, tiling),
            tuple(_list_readers(wave, tiling) for wave in _waves(readers, tiling.scored_pages)),
        )
        return batch._replace(
            budgeted=budgeted, tables=np.concatenate([batch.tables, stale.ravel(), step.block_tables])
        )


def _waves(readers: np.ndarray, room: int) -> Iterator[np.ndarray]:
    """A long chunk that is computed again would otherwise need scores for its tokens times its pages."""
    while len(readers):
        count = int(np.searchsorted(np.cumsum(readers["row"] // BLOCK_TOKENS + 1), room, side="right"))
        if not count:
            raise ValueError(f"a token under a read budget can choose among at most {room:,} pages")
        yield readers[:count]
        readers = readers[count:]


def _list_readers(readers: np.ndarray, tiling: Tiling) -> Readers[Ints]:
    ones, num_pages = np.ones(len(readers), np.int32), readers["row"] // BLOCK_TOKENS + 1
    readers["first_page"] = starts_of(num_pages)
    listed = np.zeros(len(readers), SEQUENCE)
    listed["first_token"], listed["num_tokens"], listed["width"] = readers["token"], 1, num_pages - 1
    listed["first_entry"] = readers["first_page"] * tiling.num_kv_heads
    listed["num_rows"] = (readers["budget"] - 1) * BLOCK_TOKENS + readers["row"] % BLOCK_TOKENS + 1
    scoring = _split_scoring(num_pages * BLOCK_TOKENS, tiling)
    return Readers(readers.view(np.int32), listed.view(np.int32), scoring, split_rows(listed, ones, tiling))


def _split_scoring(num_rows: Ints, tiling: Tiling) -> Ints:
    """Parts of equal length. A page's score is the same in any."""
    owners, places = ragged(np.full(len(num_rows), tiling.most_tiles(tiling.short, 1)))
    rows = num_rows[owners]
    share = -(-int(rows.sum(dtype=np.int64)) // (tiling.short.wanted * SPAN_ROWS)) * SPAN_ROWS
    tiles, indices = ragged(-(-rows // share))
    columns = owners[tiles], places[tiles] * tiling.short.queries, indices * share, (indices + 1) * share
    return np.stack(
        [*columns, np.full_like(tiles, -1), np.full_like(tiles, len(tiles))], axis=1, dtype=np.int32
    ).ravel()
