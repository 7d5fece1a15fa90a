from kvtide.contract.step import Floats
from kvtide.kv.retention.base import Evidence


class DMS:
    """Dynamic Memory Sparsification (arXiv:2506.05345): trained gates rate each row as it is written.

    Eviction is delayed: however low its rating, a row stays while it is among the last `delay`. The paper drops what
    falls below a fixed threshold, and here the budget sets the threshold, and a rating fades as its row ages.
    """

    name = "dms"
    evidence: Evidence = "gate"
    slides = False

    def __init__(self, delay: int, gates_digest: str, decay: Floats | None = None) -> None:
        self.decay = None if decay is None else decay.ravel()
        self.recent = delay
        self.identity = f"dms {gates_digest}"

    def score(self, evidence: Floats) -> Floats:
        return evidence
