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
# A sequence's queries to one KV head count token by token, and a tile is a run of them, from `first` on. Its rows are
# split into parts, and one program attends to each. The tiles with several parts come first.
PART = np.dtype([(name, np.int32) for name in ("sequence", "first", "index", "num_parts")])
# A token under a read budget, of `budget` pages. Its sequence's blocks are the entries from `first_block` on, even if
# it has page lists. `first_page` counts the pages of the readers before it in its wave.
READER = np.dtype([(name, np.int32) for name in ("token", "sequence", "row", "budget", "first_block", "first_page")])
SEQUENCE_FIELDS, PART_FIELDS, READER_FIELDS = (record.itemsize // 4 for record in (SEQUENCE, PART, READER))

SHORT_TOKENS = 32  # a sequence with more new tokens than this gets long tiles
NO_WINDOW = 2**30
_MIN_PART_ROWS = 256  # below this, writing and merging a part costs more than it gains
_ALIGNMENT = 4  # integers: Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes
_NONE = np.empty(0, np.int32)


class GroupBatch(NamedTuple, Generic[A]):
    slots: A
    sequences: A  # of SEQUENCE
    short_parts: A  # of PART; padding has no parts
    short_merges: A  # the first part of each tile that has several; -1 for padding
    long_parts: A
    long_merges: A


class Readers(NamedTuple, Generic[A]):
    """One wave of the tokens under a read budget. In its parts, a sequence is a reader."""

    records: A  # of READER; padding has a budget of 0
    listed: A  # of SEQUENCE: each as a sequence of its own, whose page lists are still to be chosen
    scoring: A  # of PART, over all its rows
    parts: A  # of PART, over the chosen ones
    merges: A


class Budgeted(NamedTuple, Generic[A]):
    """For the layers that a read budget holds for."""

    stale: A  # where the blocks to sketch start in the tables, and their number. Each is a sequence, a page and a block
    others: GroupBatch[A]  # the tiles that have tokens which read all
    waves: tuple[Readers[A], ...]


class Batch(NamedTuple, Generic[A]):
    tokens: A
    positions: A
    owners: A  # each token's sequence; -1 for padding
    chosen: A  # the tokens whose output is wanted
    observers: A  # the sequences that have some
    sources: A  # as in States, but the entry of the tables at which that state's blocks start
    targets: A
    groups: tuple[GroupBatch[A], ...]
    budgeted: Budgeted[A] | None
    tables: A  # last, so that a graph's buffer need be filled only as far as this step's tables go

    @property
    def has_prompts(self) -> bool:
        return any(len(cast(Sized, group.long_parts)) for group in self.groups)


@dataclass(frozen=True)
class Tiling:
    """Of one group."""

    gqa_size: int  # a token's queries to one KV head
    short_tile: int  # in queries
    long_tile: int
    parts_wanted: int  # of all tiles together: enough to keep the device busy
    window: int | None = None
    num_kv_heads: int = 1
    scored_pages: int = 0  # by one wave of readers, in all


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
        groups.append(tile_group(rows.slots, sequences, counts, tiling))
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


def tile_group(slots: Ints, sequences: np.ndarray, counts: Ints, tiling: Tiling) -> GroupBatch[Ints]:
    """With tiles for the first `counts` of each sequence's tokens."""
    is_short, num_old = sequences["num_tokens"] <= SHORT_TOKENS, sequences["num_rows"] - sequences["num_tokens"]
    short = split_rows(counts * is_short, num_old, tiling.short_tile, tiling)
    long = split_rows(counts * ~is_short, num_old, tiling.long_tile, tiling)
    return GroupBatch(slots, sequences.view(np.int32), *short, *long)


def empty_batch(tilings: Sequence[Tiling], *, has_readers: bool = False) -> Batch[Ints]:
    """To be padded, for a graph's capture."""
    group, readers = GroupBatch(*[_NONE] * 6), Readers(*[_NONE] * 5)
    budgeted = Budgeted(np.zeros(2, np.int32), group, (readers,)) if has_readers else None
    return Batch(_NONE, _NONE, _NONE, _NONE, _NONE, _NONE, _NONE, (group,) * len(tilings), budgeted, _NONE)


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

    def pad_parts(parts: Ints, merges: Ints, tiling: Tiling) -> tuple[Ints, Ints]:
        num_tiles, wanted = num_tokens * -(-tiling.gqa_size // tiling.short_tile), tiling.parts_wanted
        return pad(parts, (num_tiles + wanted) * PART_FIELDS), pad(merges, min(num_tiles, wanted // 2), -1)

    def pad_group(group: GroupBatch[Ints], tiling: Tiling) -> GroupBatch[Ints]:
        parts, merges = pad_parts(group.short_parts, group.short_merges, tiling)
        slots, sequences = pad(group.slots, num_tokens), pad(group.sequences, num_tokens * SEQUENCE_FIELDS)
        if has_prompts:
            long_parts, long_merges = pad_parts(group.long_parts, group.long_merges, tiling)
            group = group._replace(long_parts=long_parts, long_merges=long_merges)
        return group._replace(slots=slots, sequences=sequences, short_parts=parts, short_merges=merges)

    def pad_budgeted(budgeted: Budgeted[Ints], tiling: Tiling) -> Budgeted[Ints]:
        (wave,) = budgeted.waves
        readers = Readers(
            pad(wave.records, num_tokens * READER_FIELDS),
            pad(wave.listed, num_tokens * SEQUENCE_FIELDS),
            pad_parts(wave.scoring, _NONE, tiling)[0],
            *pad_parts(wave.parts, wave.merges, tiling),
        )
        return Budgeted(budgeted.stale, pad_group(budgeted.others, tiling), (readers,))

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


def split_rows(counts: Ints, num_old: Ints, tile: int, tiling: Tiling) -> tuple[Ints, Ints]:
    """Parts of about equal length, so that one long context among short ones does not hold up the step."""
    if not counts.any():
        return _NONE, _NONE
    sequences, places = ragged(-(-counts * tiling.gqa_size // tile))
    firsts = places * tile
    rows = np.minimum(num_old[sequences] + firsts // tiling.gqa_size, tiling.window or NO_WINDOW)
    # Rounded so that the tiles with several parts have at most `parts_wanted` between them.
    part_rows = max(_MIN_PART_ROWS, -(-int(rows.sum(dtype=np.int64)) // tiling.parts_wanted))
    num_parts = np.maximum(rows // part_rows, 1)
    order = np.argsort(num_parts == 1, kind="stable")
    runs, indices = ragged(num_parts[order])
    tiles = order[runs]
    parts = np.stack([sequences[tiles], firsts[tiles], indices, num_parts[tiles]], axis=1, dtype=np.int32)
    return parts.ravel(), starts_of(num_parts[num_parts > 1])
