"""A candidate's predictions against the exact cache's."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Self

import numpy as np

from kvtide.contract.step import Floats
from kvtide.lab.eval.logits import LogitFile, Place
from kvtide.lab.eval.passages import DEPTHS, Passage
from kvtide.lab.eval.probe import Prediction
from kvtide.lab.eval.results import Quality, Recall
from kvtide.support.errors import KvtideError


class Scores:
    def __init__(self, exact: Mapping[Place, Floats] | LogitFile, first_compared: int = 0) -> None:
        """`exact` has the logits of the targets that are to be compared, from that place in each passage on."""
        self._exact, self._first_compared = exact, first_compared
        self._divergences: dict[Passage, list[float]] = defaultdict(list)
        self._agreements: list[bool] = []
        self._surprises: list[float] = []
        self._hits: dict[Passage, list[bool]] = defaultdict(list)

    def add(self, prediction: Prediction) -> None:
        passage, index, logits = prediction
        if not np.isfinite(logits).all():
            raise KvtideError("the model's logits are not finite with these settings")
        best, target = int(logits.argmax()), passage.targets[index]
        if passage.facts:
            self._hits[passage].append(best == target)
            return
        found = _log_softmax(logits)
        self._surprises.append(-float(found[target]))
        if index >= self._first_compared and (exact := self._exact.get((passage, index))) is not None:
            wanted = _log_softmax(exact)
            self._divergences[passage].append(max(0.0, float((np.exp(wanted) * (wanted - found)).sum())))
            self._agreements.append(best == wanted.argmax())

    def quality(self, compared: Self | None = None) -> Quality:
        """KL and agreement come from `compared`, if that is given."""
        compared = compared or self
        means = [float(np.mean(each)) for each in compared._divergences.values()]
        # Tokens of one passage rise and fall together, so the passages are the independent samples.
        error = float(np.std(means, ddof=1) / np.sqrt(len(means))) if len(means) > 1 else None
        facts = [(fact.depth, all(hits[fact.answer])) for passage, hits in self._hits.items() for fact in passage.facts]
        return Quality(
            kl=float(np.mean(means)),
            kl_standard_error=error,
            top1_agreement=float(np.mean(compared._agreements)),
            perplexity=float(np.exp(np.mean(self._surprises).clip(max=700))),
            recall=[
                Recall(depth=depth, recalled=facts.count((depth, True)), planted=sum(at == depth for at, _ in facts))
                for depth in (DEPTHS if facts else ())
            ],
        )


def _log_softmax(logits: Floats) -> np.typing.NDArray[np.float64]:
    """In float64: the KL of a good format is near the rounding error of float32."""
    shifted = logits.astype(np.float64) - float(logits.max())
    return shifted - float(np.log(np.exp(shifted).sum()))
