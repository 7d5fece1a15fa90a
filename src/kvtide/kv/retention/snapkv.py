import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, FIRST_ROWS
from kvtide.contract.step import Floats
from kvtide.kv.retention.base import Evidence

_REACH = 3  # rows to each side; a row is of little use without its neighbours


class SnapKV:
    """SnapKV (arXiv:2404.14469): the rows that the latest tokens attend to, and their neighbours.

    The paper selects once, after the whole prompt, and alike for each head. Here it happens at every boundary, so that
    the prompt need never fit, and heads compete for the budget.
    """

    name = identity = "snapkv"
    evidence: Evidence = "attention"
    recent = BLOCK_TOKENS - FIRST_ROWS
    slides = False
    decay: Floats | None = None

    def score(self, evidence: Floats) -> Floats:
        pooled = np.zeros((len(evidence), evidence.shape[1] + 2 * _REACH), evidence.dtype)
        # What the first rows draw says nothing about the next ones.
        pooled[:, _REACH + FIRST_ROWS : -_REACH] = evidence[:, FIRST_ROWS:]
        old, new = pooled.ravel(), np.zeros_like(pooled).ravel()
        for shift in (1, 2, _REACH):  # the most of 2 rows, then of 4, then of 7
            np.maximum(old[:-shift], old[shift:], out=new[:-shift])
            old, new = new, old
        return old.reshape(pooled.shape)[:, : evidence.shape[1]]
