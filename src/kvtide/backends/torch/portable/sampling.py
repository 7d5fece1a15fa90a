"""Tokens and their logprobs, as the reference chooses them."""

import numpy as np
import torch
from torch import Tensor

from kvtide.backends import reference_sampling
from kvtide.backends.torch.operands import PLACED_DRAW, Draws
from kvtide.contract.step import EDIT, Masks


def sample(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor | None]:
    """For each draw, its token and then the `num_top` likeliest. Also their logprobs, if any draw asks for some.

    What a draw does not ask for is 0.
    """
    records, edits = draws.records.numpy().ravel().view(PLACED_DRAW), draws.edits.numpy().view(EDIT)
    masked = np.flatnonzero(records["mask"] >= 0).astype(np.int32)
    allowed = draws.masks.numpy().reshape(-1, -(-logits.shape[1] // 32))[records["mask"][masked]]
    result = reference_sampling.sample(
        logits.numpy(), records, edits[records["first_edit"][0] :], Masks(masked, allowed)
    )
    widths = (0, 0), (0, max(0, draws.num_top) - result.top_tokens.shape[1])
    tokens, logprobs = (
        torch.from_numpy(np.column_stack([own, np.pad(top, widths)]))
        for own, top in ((result.tokens, result.top_tokens), (result.logprobs, result.top_logprobs))
    )
    return tokens, logprobs if draws.num_top >= 0 else None


def take_drawn(tokens: Tensor, draws: Tensor, drawn: Tensor) -> None:
    """Replace the first tokens as `Step.drawn` says, from those that `sample` gave."""
    tokens[: len(draws)][draws >= 0] = drawn[draws[draws >= 0], 0]
