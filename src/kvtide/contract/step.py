"""What the engine asks of a backend in one step, and what it gets back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FEW_TOKENS = 16  # a step with fewer takes about as long, since its time goes to reading the weights

NO_BLOCK = -1

Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Floats = NDArray[np.float32]

# One record for each token to choose. The backend edits the logits, divides by the temperature, and keeps the
# tokens that pass top-k, then top-p among those, then min-p; ties at a cut are all kept. Of the kept tokens, in
# vocabulary order, it takes the first whose cumulative probability exceeds `uniform`.
DRAW = np.dtype(
    [
        ("token_index", np.int32),  # into Step.tokens: whose logits to use; never decreasing
        ("forced", np.int32),  # if not negative, report on this token and choose none
        ("num_logprobs", np.int32),  # negative: none; otherwise the token's own and this many of the likeliest
        ("num_edits", np.int32),  # how many of Step.edits, taken in order, belong to this draw
        ("top_k", np.int32),  # 0 keeps all
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("temperature", np.float32),  # 0 takes the likeliest token, the lowest id among equals
        ("uniform", np.float32),  # in [0, 1)
    ]
)

# logit = (logit / penalty if logit > 0 else logit * penalty) + bias. A draw edits a token at most once.
EDIT = np.dtype([("token", np.int32), ("penalty", np.float32), ("bias", np.float32)])


class PageLists(NamedTuple):
    """Where a sequence's rows are, if its heads need not keep the same ones. Only the first group has these.

    L is that group's layers, H its KV heads, and B the layers of `CacheLayout.block`, which is usually L. Page
    `(block * B + layer) * H + head` is that page of that block, and any head may use any page. Row r of a head is row
    r % BLOCK_TOKENS of its page r // BLOCK_TOKENS. Each head stores the sequence's new tokens as its last rows.
    """

    sequence: int  # into Step.token_counts
    pages: Ints  # [L, H, width]; entries past a head's blocks_for(row_count) are ignored
    row_counts: Ints  # [L, H], the new rows included
    # The last `num_observers` new tokens add, one after another, their attention to each row to `attention`, summed
    # over the head's queries. It is [L, H, width * BLOCK_TOKENS], contiguous, and changed in place.
    num_observers: int = 0
    attention: Floats | None = None


class Rows(NamedTuple):
    """Where a further group's rows are: as the fields of Step with these names, which are the first group's."""

    slots: Ints
    row_counts: Ints
    block_tables: Ints


class States(NamedTuple):
    """Where each sequence's recurrent state comes from, and after which of its tokens it is written out.

    What follows its last written token is forgotten, which is how a draft is rolled back. A target may be the
    sequence's own source. Nothing else that a step reads is written in it.
    """

    blocks: Ints  # [N, StateLayout.num_blocks]: each row is one state
    sources: Ints  # [S] into `blocks`; -1 is all zeros
    targets: Ints  # [T] into `blocks`, each at most once; -1 is none


class Masks(NamedTuple):
    """Draws that may choose only some tokens. Any other is banned, as by a bias of -inf."""

    draws: Ints  # [M] into Step.draws, increasing
    allowed: Ints  # [M, ceil(vocabulary / 32)]: token t is bit t % 32 of word t // 32


class ReadBudgets(NamedTuple):
    """Tokens that read only some of their pages, which they choose as sketches.py defines.

    A token does so alike wherever it stands: alone, as a draft, or in a chunk beside tokens that read all.
    """

    # [T]: the pages that the average KV head reads. 0 is all of them, with the same bits as in a step without budgets.
    # Any other is at least LEAST_PAGES, and fewer than the token has.
    pages: Ints
    # Into Step.token_counts, increasing: those that skip pages now or will later. None has page lists. A backend may
    # sketch their pages as they fill, which spares it reading them again.
    sequences: Ints


class Step(NamedTuple):
    """One ragged batch of T new tokens from S sequences.

    Every layer stores all T keys and values before it attends. A sequence's new tokens are its last rows, and each
    attends to the rows up to its own. A sequence with page lists has a row count of 0, and so no block table, and its
    slots are ignored. In any group, a block that lies wholly behind the window of a sequence's first new token may be
    NO_BLOCK.
    """

    tokens: Ints  # [T]
    positions: Ints  # [T] for RoPE
    slots: Ints  # [T] block * BLOCK_TOKENS + offset: where the key and value go
    token_counts: Ints  # [S] new tokens of each sequence; they sum to T
    row_counts: Ints  # [S] rows of each sequence, the new ones included
    block_tables: Ints  # each sequence's blocks_for(row_count) blocks, end to end
    draws: NDArray[np.void]  # [R] of DRAW
    edits: NDArray[np.void]  # of EDIT
    page_lists: Sequence[PageLists] = ()  # in the order of their sequences
    masks: Masks | None = None
    wants_gates: bool = False  # needs Backend.load_gates
    wants_logits: bool = False
    # [T] into the draws of the latest step that had any: token t is the one that draw `drawn[t]` chooses, whatever
    # `tokens` holds, unless that is -1. So a step can be queued while the last one runs. It needs Backend.overlaps.
    drawn: Ints | None = None
    further_rows: Sequence[Rows] = ()  # for each group after the first
    states: States | None = None  # if the model has any
    read_budgets: ReadBudgets | None = None  # needs a backend without `Backend.budget_obstacle`
    # Increasing: empty blocks of the pool, in which the backend may keep copies of the overflow's pages. It may count
    # on a copy for as long as every step names its block, and nothing else writes there.
    spare_blocks: Sequence[int] = ()
    # Its draws say only whose logits they need, and `Backend.draw` brings the rest. It needs Backend.overlaps.
    draws_later: bool = False
    listed_blocks: Sequence[int] = ()  # if given, these have all pages of the page lists, which spares a search


class OverflowReads(NamedTuple):
    """The overflow's pages that the tokens under a read budget attended to."""

    hits: int  # were in memory
    misses: int  # had to be waited for
    num_bytes: int  # read from the file, for pages that were fetched ahead and not used too


class StepResult(NamedTuple):
    """Logprobs are the model's own, taken before edits and temperature. Entries not asked for are undefined."""

    tokens: Ints  # [R]
    logprobs: Floats  # [R]
    top_tokens: Ints  # [R, max(num_logprobs, 0)], likeliest first, the lowest id among equals
    top_logprobs: Floats  # as top_tokens
    gate_logits: Floats | None = None  # [T, layers, KV heads] of the first group
    logits: Floats | None = None  # [R, vocabulary], before edits and masks
    # Into Step.token_counts, increasing: the sequences with a key or value that is out of range, as pages.py defines
    # it. Their new rows and their draws are wrong. A sequence that reads none of those rows is unaffected.
    out_of_range: Sequence[int] = ()
    overflow_reads: OverflowReads | None = None
