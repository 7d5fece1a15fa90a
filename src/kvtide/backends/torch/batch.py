"""A step as the kernels read it: one array of integers, built without a loop over dense sequences, sent in one copy."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Ints, Step

A = TypeVar("A")

# A sequence with page lists has a width. Its part of `tables` is then its row counts, [L, H], and its pages,
# [L, H, width]; a dense one's is its block table. `first_observed` is where its pages start among the observed ones.
SEQUENCE = np.dtype(
    [
        (name, np.int32)
        for name in ("first_token", "num_tokens", "num_rows", "first_entry", "width", "num_observers", "first_observed")
    ]
)
# A tile is a few consecutive tokens of a sequence. Its rows are split into parts, and one program attends to each.
PART = np.dtype([(name, np.int32) for name in ("sequence", "first", "index", "num_parts")])
SEQUENCE_FIELDS, PART_FIELDS = SEQUENCE.itemsize // 4, PART.itemsize // 4

SHORT_TOKENS = 32  # a sequence with more new tokens than this gets long tiles
_MIN_PART_ROWS = 256  # below this, writing and merging a part costs more than it gains
_ALIGNMENT = 4  # integers: Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes


class Batch(NamedTuple, Generic[A]):
    tokens: A
    positions: A
    slots: A
    owners: A  # each token's sequence; -1 for padding
    chosen: A  # the tokens whose output is wanted
    sequences: A  # of SEQUENCE
    short_parts: A  # of PART; padding has no parts
    short_merges: A  # the first part of each tile that has several; -1 for padding
    long_parts: A
    long_merges: A
    observers: A  # the sequences that have some
    tables: A  # last, so that a graph's buffer need be filled only as far as this step's tables go


@dataclass(frozen=True)
class Tiling:
    short_tokens: int  # in a tile
    long_tokens: int
    parts_wanted: int  # of all tiles together: enough to keep the device busy


def make_batch(step: Step, tiling: Tiling) -> Batch[Ints]:
    counts = step.token_counts
    sequences = np.zeros(len(counts), SEQUENCE)
    sequences["first_token"], sequences["num_tokens"] = starts_of(counts), counts
    sequences["num_rows"] = step.row_counts
    sequences["first_entry"] = starts_of(-(-step.row_counts // BLOCK_TOKENS))
    tables = [step.block_tables]
    if lists := step.page_lists:
        listed = [each.sequence for each in lists]
        tables += [array.ravel() for each in lists for array in (each.row_counts, each.pages)]
        sizes = np.array([len(table) for table in tables])
        observers = np.array([each.num_observers for each in lists])
        sequences["num_rows"][listed] = [each.row_counts.max() for each in lists]
        sequences["first_entry"][listed] = starts_of(sizes)[1::2]
        sequences["width"][listed] = [each.pages.shape[2] for each in lists]
        sequences["num_observers"][listed] = observers
        sequences["first_observed"][listed] = starts_of(sizes[2::2] * (observers > 0))
    is_short = counts <= SHORT_TOKENS
    return Batch(
        step.tokens,
        step.positions,
        step.slots,
        np.repeat(np.arange(len(counts), dtype=np.int32), counts),
        step.draws["token_index"],
        sequences.view(np.int32),
        *_split(counts * is_short, sequences["num_rows"], tiling.short_tokens, tiling.parts_wanted),
        *_split(counts * ~is_short, sequences["num_rows"], tiling.long_tokens, tiling.parts_wanted),
        np.flatnonzero(sequences["num_observers"]).astype(np.int32),
        np.concatenate(tables),
    )


def pad_batch(batch: Batch[Ints], num_tokens: int, tiling: Tiling) -> Batch[Ints]:
    """Give a batch of short tiles the sizes that all batches of at most `num_tokens` share. All tokens are chosen."""

    def pad(array: Ints, size: int, value: int = 0) -> Ints:
        padded = np.full(size, value, np.int32)
        padded[: len(array)] = array
        return padded

    return batch._replace(
        tokens=pad(batch.tokens, num_tokens),
        positions=pad(batch.positions, num_tokens),
        slots=pad(batch.slots, num_tokens),
        owners=pad(batch.owners, num_tokens, -1),
        chosen=np.arange(num_tokens, dtype=np.int32),
        sequences=pad(batch.sequences, num_tokens * SEQUENCE_FIELDS),
        short_parts=pad(batch.short_parts, (num_tokens + tiling.parts_wanted) * PART_FIELDS),
        short_merges=pad(batch.short_merges, min(num_tokens, tiling.parts_wanted // 2), -1),
    )


def pack(batch: Batch[Ints]) -> Ints:
    starts = _section_starts(batch)
    packed = np.zeros(starts[-1] + len(batch.tables), np.int32)
    for start, section in zip(starts, batch, strict=True):
        packed[start : start + len(section)] = section
    return packed


def unpack(packed: Tensor, like: Batch[Ints]) -> Batch[Tensor]:
    """Views of `packed`. The tables take all the rest of it."""
    starts = _section_starts(like)
    sections = [packed[start : start + len(section)] for start, section in zip(starts, like, strict=True)]
    return Batch(*sections)._replace(tables=packed[starts[-1] :])


def starts_of(sizes: Ints) -> Ints:
    starts: Ints = np.cumsum(sizes, dtype=np.int32) - sizes.astype(np.int32)
    return starts


def ragged(sizes: Ints) -> tuple[Ints, Ints]:
    """For runs of these sizes, end to end: each item's run, and its place in that run."""
    runs = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    return runs, np.arange(len(runs), dtype=np.int32) - starts_of(sizes)[runs]


def _section_starts(batch: Batch[Ints]) -> list[int]:
    starts = [0]
    for section in batch[:-1]:
        starts.append(starts[-1] + -(-len(section) // _ALIGNMENT) * _ALIGNMENT)
    return starts


def _split(counts: Ints, num_rows: Ints, tile_tokens: int, parts_wanted: int) -> tuple[Ints, Ints]:
    """Parts of about equal length, so that one long context among short ones does not hold up the step."""
    if not counts.any():
        return np.empty(0, np.int32), np.empty(0, np.int32)
    sequences, places = ragged(-(-counts // tile_tokens))
    firsts = places * tile_tokens
    rows = (num_rows - counts)[sequences] + firsts
    # Rounded so that the tiles with several parts have at most `parts_wanted` between them.
    part_rows = max(_MIN_PART_ROWS, -(-int(rows.sum(dtype=np.int64)) // parts_wanted))
    num_parts = np.maximum(rows // part_rows, 1)
    tiles, indices = ragged(num_parts)
    parts = np.stack([sequences[tiles], firsts[tiles], indices, num_parts[tiles]], axis=1, dtype=np.int32)
    return parts.ravel(), starts_of(num_parts)[num_parts > 1]
