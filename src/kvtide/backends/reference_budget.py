"""The rows that the reference backend hides from tokens under a read budget."""

import math

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.sketches import LEAST_PAGES, candidates, choose, shares, sketch
from kvtide.contract.step import Floats, Ints


def skipped_rows(queries: Floats, keys: Floats, sinks: Floats | None, budgets: Ints) -> NDArray[np.bool_]:
    """[KV heads, tokens, rows], for the last tokens of one sequence in one layer. It sketches anew every time.

    Queries are [tokens, query heads, width], keys [KV heads, rows, width], and `budgets` are in pages.
    """
    num_heads, num_rows, width = keys.shape
    queries = queries.reshape(len(queries), num_heads, -1, width) / np.float32(math.sqrt(width))
    sinks = np.empty((*queries.shape[1:3], 0), np.float32) if sinks is None else sinks.reshape(num_heads, -1, 1)
    full_pages = keys[:, : num_rows - num_rows % BLOCK_TOKENS].reshape(num_heads, -1, BLOCK_TOKENS, width)
    sketched = [sketch(pages).keys for pages in full_pages]
    skipped = np.zeros((num_heads, len(queries), num_rows), np.bool_)
    for token in np.flatnonzero(budgets).tolist():
        row = num_rows - len(queries) + token
        if not LEAST_PAGES <= budgets[token] <= row // BLOCK_TOKENS:
            raise ValueError(f"the token in row {row} cannot choose {budgets[token]} pages")
        pages = candidates(row)
        rows = slice(pages.start * BLOCK_TOKENS, pages.stop * BLOCK_TOKENS)
        always_read = np.delete(keys[:, : row + 1], rows, axis=1)
        certain = np.concatenate([queries[token] @ always_read.swapaxes(1, 2), sinks], axis=2)
        expected = map(shares, queries[token], (own[pages.start : pages.stop] for own in sketched), certain)
        skipped[:, token, rows] = ~choose(np.stack([*expected]), budgets[token]).repeat(BLOCK_TOKENS, axis=1)
    return skipped
