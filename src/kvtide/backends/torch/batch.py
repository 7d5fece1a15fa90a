"""A step as the kernels read it: one array of integers, built without a loop over dense sequences, sent in one copy."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
from torch import Tensor

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Ints, PageLists, Rows, Step

A = TypeVar("A")

# Block i of a dense sequence is entry `first_entry + i` of the tables, which lack the blocks behind its window.
# A sequence with page lists has a width. From `first_entry` on it has [L, H, 1 + width]: each head's row count, and
# then its pages. `first_observed` is where its pages start among the observed ones.
SEQUENCE = np.dtype(
    [
        (name, np.int32)
        for name in ("first_token", "num_tokens", "num_rows", "first_entry", "width", "num_observers", "first_observed")
    ]
)
# A sequence's queries to one KV head count token by token, and a tile is a run of them, from `first` on. A part is a
# tile's rows from `start` to `end`, and one program attends to it. It leaves each query's sums in a slot, from `slot`
# on, or with -1 there it gives the result itself. `count` is that of all the parts in its array. Padding is 0.
PART = np.dtype([(name, np.int32) for name in ("sequence", "first", "start", "end", "slot", "count")])
# MERGED_QUERIES of a tile whose parts leave sums. A part's slots are `stride` after the last's. Padding has no parts.
MERGE = np.dtype([(name, np.int32) for name in ("sequence", "first", "slot", "stride", "num_parts")])
# A token under a read budget, of `budget` pages. Its sequence's blocks are the entries from `first_block` on, even if
# it has page lists. `first_page` counts the pages of the readers before it in its wave.
READER = np.dtype([(name, np.int32) for name in ("token", "sequence", "row", "budget", "first_block", "first_page")])
SEQUENCE_FIELDS, PART_FIELDS, MERGE_FIELDS, READER_FIELDS = (
    each.itemsize // 4 for each in (SEQUENCE, PART, MERGE, READER)
)

SPAN_ROWS = 512  # a softmax starts afresh at each multiple of this, so that rows can be split there and change no sum
MERGED_QUERIES = 4
SHORT_TOKENS = 32  # a sequence with more new tokens than this gets long tiles
NO_WINDOW = 2**30
_ALIGNMENT = 4  # integers: Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes
_NONE = np.empty(0, np.int32)


class Parts(NamedTuple, Generic[A]):
    short: A  # of PART, for short tiles
    long: A
    merges: A  # of MERGE, for both


class GroupBatch(NamedTuple, Generic[A]):
    slots: A
    sequences: A  # of SEQUENCE
    parts: Parts[A]


class Readers(NamedTuple, Generic[A]):
    """One wave of the tokens under a read budget. In its parts, a sequence is a reader."""

    records: A  # of READER; padding has a budget of 0
    listed: A  # of SEQUENCE: each as a sequence of its own, whose page lists are still to be chosen
    scoring: A  # of PART, over all its rows
    parts: Parts[A]  # over the chosen ones


class Budgeted(NamedTuple, Generic[A]):
    """For the layers that a read budget holds for."""

    stale: A  # where the blocks to sketch start in the tables, and their number. Each is a sequence, a page and a block
    others: Parts[A]  # of the tiles that have tokens which read all
    waves: tuple[Readers[A], ...]


class Batch(NamedTuple, Generic[A]):
    tokens: A
    positions: A
    owners: A  # each token's sequence; -1 for padding
    chosen: A  # the tokens whose output is wanted
    observers: A  # the sequences that have some; -1 for padding
    sources: A  # as in States, but the entry of the tables at which that state's blocks start
    targets: A
    groups: tuple[GroupBatch[A], ...]
    budgeted: Budgeted[A] | None
    tables: A  # last, so that a graph's buffer need be filled only as far as this step's tables go

    @property
    def has_prompts(self) -> bool:
        return any(len(cast(Sized, group.parts.long)) for group in self.groups)


class QueryTile(NamedTuple):
    """How attention's programs take tiles of one size. None of it changes a result."""

    queries: int
    least_tokens: int  # of a sequence that has such tiles
    wanted: int  # the parts, of all tiles together, that keep the device busy
    split_slots: int  # for the sums of the parts after each tile's first
    warps: int = 4
    stages: int = 2
    registers: int = 255  # of a thread, at most
    parks: bool = False  # the sums of its earlier spans wait in memory


@dataclass(frozen=True)
class Tiling:
    """Of one group."""

    gqa_size: int  # a token's queries to one KV head
    short: QueryTile
    long: QueryTile
    window: int | None = None
    num_kv_heads: int = 1
    scored_pages: int = 0  # by one wave of readers, in all

    @property
    def tiles(self) -> tuple[QueryTile, QueryTile]:
        return self.short, self.long

    def most_tiles(self, tile: QueryTile, num_tokens: int) -> int:
        whole = num_tokens * self.gqa_size // tile.queries
        return min(whole + num_tokens // tile.least_tokens, num_tokens * -(-self.gqa_size // tile.queries))

    def least_slots(self, tile: QueryTile) -> int:
        """That a part counts as taking, so that the slots also limit the number of parts."""
        return min(self.gqa_size * tile.least_tokens, tile.queries)


def make_batch(step: Step, tilings: Sequence[Tiling]) -> Batch[Ints]:
    counts, groups, tables = step.token_counts, list[GroupBatch[Ints]](), list[Ints]()
    for rows, tiling in zip(rows_of(step), tilings, strict=True):
        sequences = np.zeros(len(counts), SEQUENCE)
        sequences["first_token"], sequences["num_tokens"] = starts_of(counts), counts
        sequences["num_rows"] = rows.row_counts
        blocks, first_entries = visible_blocks(rows, counts, tiling.window)
        sequences["first_entry"] = sum(map(len, tables)) + first_entries
        tables.append(blocks)
        if step.page_lists and not groups:
            tables += _list_pages(step.page_lists, sequences, len(blocks))
        groups.append(GroupBatch(rows.slots, sequences.view(np.int32), split_rows(sequences, counts, tiling)))
    sources = targets = _NONE
    if states := step.states:
        start, width = sum(map(len, tables)), states.blocks.shape[1]
        sources, targets = (np.where(at < 0, -1, start + at * width) for at in (states.sources, states.targets))
        tables.append(states.blocks.ravel())
    return Batch(
        step.tokens,
        step.positions,
        np.repeat(np.arange(len(counts), dtype=np.int32), counts),
        step.draws["token_index"],
        np.array([each.sequence for each in step.page_lists if each.num_observers], np.int32),
        sources,
        targets,
        tuple(groups),
        None,
        np.concatenate(tables),
    )


def empty_batch(tilings: Sequence[Tiling], *, has_readers: bool = False) -> Batch[Ints]:
    """To be padded, for a graph's capture."""
    parts = Parts(_NONE, _NONE, _NONE)
    budgeted = Budgeted(np.zeros(2, np.int32), parts, (Readers(_NONE, _NONE, _NONE, parts),)) if has_readers else None
    groups = (GroupBatch(_NONE, _NONE, parts),) * len(tilings)
    return Batch(_NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE, groups, budgeted, _NONE)


def rows_of(step: Step) -> list[Rows]:
    """For each group."""
    return [Rows(step.slots, step.row_counts, step.block_tables), *step.further_rows]


def visible_blocks(rows: Rows, token_counts: Ints, window: int | None) -> tuple[Ints, Ints]:
    """The tables without the blocks behind the window, and where each sequence's block 0 would be in them."""
    widths = -(-rows.row_counts // BLOCK_TOKENS)
    if window is None:
        return rows.block_tables, starts_of(widths)
    hidden = np.maximum(rows.row_counts - token_counts - window + 1, 0) // BLOCK_TOKENS
    owners, places = ragged(widths - hidden)
    return rows.block_tables[(starts_of(widths) + hidden)[owners] + places], starts_of(widths - hidden) - hidden


def pad_batch(
    batch: Batch[Ints],
    num_tokens: int,
    tilings: Sequence[Tiling],
    *,
    has_prompts: bool = False,
    has_observers: bool = False,
) -> Batch[Ints]:
    """Give it the sizes that all batches of at most `num_tokens` share, with or without prompts and observers.

    All tokens are chosen.
    """

    def pad(array: Ints, size: int, value: int = 0) -> Ints:
        padded = np.full(size, value, np.int32)
        padded[: len(array)] = array
        return padded

    def pad_parts(parts: Parts[Ints], tiling: Tiling, has_long: bool = has_prompts) -> Parts[Ints]:
        short, long = (
            (tiling.most_tiles(tile, num_tokens) + tile.split_slots // tiling.least_slots(tile)) * PART_FIELDS
            for tile in tiling.tiles
        )
        merges = num_tokens * -(-tiling.gqa_size // MERGED_QUERIES) * MERGE_FIELDS
        return Parts(pad(parts.short, short), pad(parts.long, long * has_long), pad(parts.merges, merges))

    def pad_group(group: GroupBatch[Ints], tiling: Tiling) -> GroupBatch[Ints]:
        slots, sequences = pad(group.slots, num_tokens), pad(group.sequences, num_tokens * SEQUENCE_FIELDS)
        return GroupBatch(slots, sequences, pad_parts(group.parts, tiling))

    def pad_budgeted(budgeted: Budgeted[Ints], tiling: Tiling) -> Budgeted[Ints]:
        (wave,) = budgeted.waves
        readers = Readers(
            pad(wave.records, num_tokens * READER_FIELDS),
            pad(wave.listed, num_tokens * SEQUENCE_FIELDS),
            pad(wave.scoring, (tiling.most_tiles(tiling.short, num_tokens) + tiling.short.wanted) * PART_FIELDS),
            pad_parts(wave.parts, tiling, False),
        )
        return Budgeted(budgeted.stale, pad_parts(budgeted.others, tiling), (readers,))

    return batch._replace(
        tokens=pad(batch.tokens, num_tokens),
        positions=pad(batch.positions, num_tokens),
        owners=pad(batch.owners, num_tokens, -1),
        chosen=np.arange(num_tokens, dtype=np.int32),
        observers=pad(batch.observers, num_tokens * has_observers, -1),
        sources=pad(batch.sources, num_tokens, -1),
        targets=pad(batch.targets, num_tokens, -1),
        groups=tuple(map(pad_group, batch.groups, tilings)),
        budgeted=batch.budgeted and pad_budgeted(batch.budgeted, tilings[0]),
    )


def pack(batch: Batch[Ints]) -> Ints:
    sections = _sections(batch)
    packed = np.zeros(sections[-1][0] + len(batch.tables), np.int32)
    for start, section in sections:
        packed[start : start + len(section)] = section
    return packed


def unpack(packed: Tensor, like: Batch[Ints]) -> Batch[Tensor]:
    """Views of `packed`. The tables take all the rest of it."""
    sections = _sections(like)
    views = (packed[start : start + len(section)] for start, section in sections)
    batch: Batch[Tensor] = _rebuild(like, views)
    return batch._replace(tables=packed[sections[-1][0] :])


def starts_of(sizes: Ints) -> Ints:
    starts: Ints = np.cumsum(sizes, dtype=np.int32) - sizes.astype(np.int32)
    return starts


def ragged(sizes: Ints) -> tuple[Ints, Ints]:
    """For runs of these sizes, end to end: each item's run, and its place in that run."""
    runs = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    return runs, np.arange(len(runs), dtype=np.int32) - starts_of(sizes)[runs]


def _sections(batch: Batch[Ints]) -> list[tuple[int, Ints]]:
    """Each array, and where it starts when they are packed."""
    arrays = [*_arrays(batch)]
    sizes = (-(-len(array) // _ALIGNMENT) * _ALIGNMENT for array in arrays[:-1])
    return list(zip(accumulate(sizes, initial=0), arrays, strict=True))


def _arrays(tree: tuple[Any, ...]) -> Iterator[Ints]:
    for part in tree:
        if isinstance(part, tuple):
            yield from _arrays(part)
        elif part is not None:
            yield part


def _rebuild(like: Any, views: Iterator[Tensor]) -> Any:
    """The same tuples, with a view for each array."""
    if not isinstance(like, tuple):
        return None if like is None else next(views)
    return getattr(like, "_make", tuple)([_rebuild(part, views) for part in like])


def _list_pages(lists: Sequence[PageLists], sequences: np.ndarray, first_entry: int) -> list[Ints]:
    """Fill in these sequences, and return their part of the tables."""
    listed, observers = [each.sequence for each in lists], np.array([each.num_observers for each in lists])
    tables = [np.concatenate([each.row_counts[..., None], each.pages], axis=2).ravel() for each in lists]
    sequences["num_rows"][listed] = [each.row_counts.max() for each in lists]
    sequences["first_entry"][listed] = first_entry + starts_of(np.array([len(table) for table in tables]))
    sequences["width"][listed] = [each.pages.shape[2] for each in lists]
    sequences["num_observers"][listed] = observers
    sequences["first_observed"][listed] = starts_of(np.array([each.pages.size for each in lists]) * (observers > 0))
    return tables


def split_rows(sequences: np.ndarray, counts: Ints, tiling: Tiling) -> Parts[Ints]:
    """For the first `counts` of each sequence's tokens."""
    is_short = sequences["num_tokens"] < tiling.long.least_tokens
    short, short_merges, num_slots = _split_tiles(sequences, counts * is_short, tiling, tiling.short, 0)
    long, long_merges, _ = _split_tiles(sequences, counts * ~is_short, tiling, tiling.long, num_slots)
    return Parts(short, long, np.concatenate([short_merges, long_merges]))


def _split_tiles(
    sequences: np.ndarray, counts: Ints, tiling: Tiling, tile: QueryTile, first_slot: int
) -> tuple[Ints, Ints, int]:
    """The parts, the merges, and the slots that they take.

    A program joins its spans in order, as a merge joins parts. So a tile's first part may have any number of spans,
    but each later part has one.
    """
    if not counts.any():
        return _NONE, _NONE, 0
    owners, places = ragged(-(-counts * tiling.gqa_size // tile.queries))
    firsts, num_tokens = places * tile.queries, sequences["num_tokens"][owners]
    sizes = np.minimum(num_tokens * tiling.gqa_size - firsts, tile.queries)
    num_old = sequences["num_rows"][owners] - num_tokens
    ends = (num_old + (firsts + sizes - 1) // tiling.gqa_size) // SPAN_ROWS + 1
    spans = ends - np.maximum(num_old + firsts // tiling.gqa_size - (tiling.window or NO_WINDOW) + 1, 0) // SPAN_ROWS
    num_splits = _count_splits(spans, np.maximum(sizes, tiling.least_slots(tile)), tile)
    is_merged = num_splits > 0
    taken = is_merged * (num_splits + 1) * sizes
    slots = np.where(is_merged, first_slot + starts_of(taken), -1)

    order = np.argsort(num_splits - spans, kind="stable")  # the first parts from the longest on, and then the others
    split, later = ragged(num_splits)
    tiles, indices = np.concatenate([order, split]), np.concatenate([np.zeros_like(order), later + 1])
    parts = np.empty(len(tiles), PART)
    parts["sequence"], parts["first"], parts["count"] = owners[tiles], firsts[tiles], len(tiles)
    parts["end"] = ((ends - num_splits)[tiles] + indices) * SPAN_ROWS
    parts["start"], parts["slot"] = (parts["end"] - SPAN_ROWS) * (indices > 0), slots[tiles] + indices * sizes[tiles]

    merged, skipped = ragged(is_merged * -(-sizes // MERGED_QUERIES))
    merges = np.stack([owners, firsts, slots, sizes, num_splits + 1], axis=1, dtype=np.int32)[merged]
    merges[:, 1:3] += skipped[:, None] * MERGED_QUERIES
    return parts.view(np.int32), merges.ravel(), int(taken.sum())


def _count_splits(spans: Ints, slots: Ints, tile: QueryTile) -> Ints:
    """Each tile's parts after the first. One with well over its share of the spans would hold up the step."""
    share = -(-int(spans.sum()) // tile.wanted)
    num_splits: Ints = (spans - share) * (2 * spans > 3 * share)
    while (excess := int(num_splits @ slots) - tile.split_slots) > 0:  # lengthen all first parts alike
        num_splits = np.maximum(num_splits + -excess // int(slots[num_splits > 0].sum()), 0)
    return num_splits
