"""The DRAW and EDIT contract of `kvtide.contract.step`, one draw at a time."""

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.step import Floats, Masks, StepResult


def sample(logits: Floats, draws: NDArray[np.void], edits: NDArray[np.void], masks: Masks | None = None) -> StepResult:
    """`logits` has one row for each draw."""
    width = int(draws["num_logprobs"].max(initial=0))
    result = StepResult(
        tokens=np.zeros(len(draws), np.int32),
        logprobs=np.zeros(len(draws), np.float32),
        top_tokens=np.zeros((len(draws), width), np.int32),
        top_logprobs=np.zeros((len(draws), width), np.float32),
    )
    allowed = dict(zip(masks.draws.tolist(), masks.allowed, strict=True)) if masks else {}
    first_edit = 0
    for index, (row, draw) in enumerate(zip(logits, draws, strict=True)):
        own_edits = edits[first_edit : first_edit + draw["num_edits"]]
        first_edit += len(own_edits)
        edited = _edited(row, own_edits)
        if index in allowed:
            tokens = np.arange(len(row))
            edited[(allowed[index][tokens // 32] >> tokens % 32) & 1 == 0] = -np.inf
        token = draw["forced"] if draw["forced"] >= 0 else _choose(edited, draw)
        result.tokens[index] = token
        if draw["num_logprobs"] >= 0:
            shifted = row - row.max()
            logprobs = shifted - np.log(np.exp(shifted).sum())
            result.logprobs[index] = logprobs[token]
            if draw["num_logprobs"] > 0:
                top = np.argsort(-row, kind="stable")[: draw["num_logprobs"]]
                result.top_tokens[index, : len(top)] = top
                result.top_logprobs[index, : len(top)] = logprobs[top]
    return result


def _edited(logits: Floats, edits: NDArray[np.void]) -> Floats:
    old = logits[edits["token"]]
    edited = logits.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        new = np.where(old > 0, old / edits["penalty"], old * edits["penalty"]) + edits["bias"]
    # A ban holds even where an extreme penalty has overflowed, and no logit may become +inf.
    edited[edits["token"]] = np.where(edits["bias"] == -np.inf, -np.inf, np.minimum(new, np.finfo(np.float32).max))
    return edited


def _choose(logits: Floats, draw: np.void) -> int:
    if draw["temperature"] == 0 or not np.isfinite(logits.max()):  # all banned, or NaN from damaged weights
        return int(logits.argmax())
    # Probabilities relative to the likeliest token's. In float64 no temperature can overflow them.
    weights = np.exp((logits.astype(np.float64) - logits.max()) / draw["temperature"])
    if 0 < draw["top_k"] < len(logits):
        weights[logits < np.sort(logits)[-draw["top_k"]]] = 0
    if draw["top_p"] < 1:
        order = np.argsort(-logits)
        mass = np.cumsum(weights[order])
        last_needed = order[np.searchsorted(mass, draw["top_p"] * mass[-1])]
        weights[logits < logits[last_needed]] = 0
    weights[weights < draw["min_p"]] = 0
    mass = np.cumsum(weights)
    return int(np.searchsorted(mass, draw["uniform"] * mass[-1], side="right"))
