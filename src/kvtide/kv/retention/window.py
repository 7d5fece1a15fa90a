import numpy as np

from kvtide.contract.step import Floats
from kvtide.kv.retention.base import Evidence


class Window:
    """StreamingLLM (arXiv:2309.17453): the first rows, which draw the spare attention, and the latest.

    The paper renumbers every row at every step. RoPE sees only distances, so here only the first rows move.
    """

    name = identity = "window"
    evidence: Evidence = "none"
    recent = 1
    slides = True
    decay: Floats | None = None

    def score(self, evidence: Floats) -> Floats:
        return np.broadcast_to(np.arange(evidence.shape[1], dtype=np.float32), evidence.shape)
