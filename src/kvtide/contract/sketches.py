"""How a token under a read budget chooses its pages, in NumPy: the definition that kernels follow.

    pages of one KV head   | first |-------- candidates --------| the one before | the token's own |
                             read    the best, by their sketches       read          read, up to the token

A token then attends to the rows of those pages as they are stored, and to no others. This holds in the layers of
`ModelSpec.attends_to_all`; one that reads another layer's keys chooses for itself.

A sketch is a function of one full page's keys, as `Pages.read` gives them. Under latent attention a key is the whole
row, keys and then values. Sketches belong to the backend, in any arrangement, and never leave it. It may make one at
any time between the page's last write and the first token that needs it, which may come in the same step. Every write
makes a sketch stale: a step's, and that of `copy_blocks`, `repack`, `write_block` or `SavedBlock.restore`.

A backend may round queries and scores coarsely, and so break near ties in its own way. Its choice must still depend on
nothing but the token's queries and its sequence's rows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Halves
from kvtide.contract.row_codes import Bytes, Floats

VERSION = 1  # of the sketch and the choice; part of the key of every row that is computed under a budget
LATEST_PAGES = 2  # always read, as the first is
LEAST_PAGES = LATEST_PAGES + 2  # one of them is chosen
LEAST_ROWS = LEAST_PAGES * BLOCK_TOKENS
WHY_LEAST = f"a head reads its first page of {BLOCK_TOKENS} rows, its last {LATEST_PAGES}, and at least one other"
CHANNEL_BYTES = BLOCK_TOKENS // 4 + 4  # of a page's sketch: 2 bits a row, a mean and a step

_HALF_MAX = float(np.finfo(np.float16).max)


class Sketches(NamedTuple):
    """Each channel of a page's keys is rounded to four levels about its mean, one standard deviation apart."""

    means: Halves  # [pages, 1, width]
    steps: Halves  # likewise
    codes: Bytes  # [pages, BLOCK_TOKENS, width], from 0 to 3

    @property
    def keys(self) -> Floats:
        return np.asarray(self.means + self.steps * (self.codes.astype(np.float32) - 1.5), np.float32)


def sketch(keys: Floats) -> Sketches:
    """Of [pages, BLOCK_TOKENS, width]."""
    means = keys.mean(axis=1, keepdims=True).clip(-_HALF_MAX, _HALF_MAX).astype(np.float16)
    centred = keys - means
    steps = np.sqrt(np.square(centred).mean(axis=1, keepdims=True)).clip(0, _HALF_MAX).astype(np.float16)
    return Sketches(means, steps, (centred >= -steps).astype(np.uint8) + (centred >= 0) + (centred >= steps))


def candidates(row: int) -> range:
    """The pages that the token in this row may skip."""
    return range(1, row // BLOCK_TOKENS + 1 - LATEST_PAGES)


def shares(queries: Floats, sketched: Floats, certain: Floats) -> Floats:
    """The attention that each candidate is expected to get, summed over one KV head's query heads.

    `queries` are [query heads, width], scaled so that their products with keys are the logits. `sketched` is the
    candidates' `Sketches.keys`. `certain` is [query heads, any]: the true logits of the rows that are always read,
    and of the head's sink if it has one.
    """
    logits = np.einsum("qc,prc->qpr", queries, sketched, optimize=True)
    greatest = np.maximum(logits.max(axis=(1, 2)), certain.max(axis=1))[:, None]
    weights = np.exp(logits - greatest[..., None]).sum(axis=2)
    totals = weights.sum(axis=1, keepdims=True) + np.exp(certain - greatest).sum(axis=1, keepdims=True)
    return np.asarray((weights / totals).sum(axis=0), np.float32)


def choose(expected: Floats, num_pages: int) -> NDArray[np.bool_]:
    """Which candidates a token reads in one layer, given their `shares` as [KV heads, candidates] and its budget.

    Among equal shares the earlier page wins.
    """
    chosen = np.zeros(expected.shape, np.bool_)
    best = np.argsort(-expected, axis=1, kind="stable")[:, : num_pages - LATEST_PAGES - 1]
    np.put_along_axis(chosen, best, True, axis=1)
    return chosen


def rows_read(num_rows: int, budget: int) -> int:
    """By the average KV head, for the last of this many rows, if that is no prompt's."""
    if num_rows <= budget:
        return num_rows
    return budget // BLOCK_TOKENS * BLOCK_TOKENS - -num_rows % BLOCK_TOKENS
