"""Decoding steps as captured graphs, one for each of a few batch sizes."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvtide.backends.torch.batch import Batch, make_batch, pack, pad_batch, unpack
from kvtide.backends.torch.model import Model
from kvtide.contract.step import DRAW, EDIT, Ints, Rows, Step

MAX_TOKENS = 512  # beyond this, a step outlasts its launches
_BATCH_INTEGERS = 2**22


def graph_sizes(most_tokens: int) -> list[int]:
    """Padding costs nothing while the weights' reading bounds a step, and at most a quarter after that."""
    sizes = [1, 2, 4, 8, 16, 32, 48, *range(64, 128, 16), *range(128, MAX_TOKENS + 1, 32)]
    return sizes[: bisect_left(sizes, most_tokens) + 1]


class Graphs:
    """All read one batch and write one output, so each replay overwrites the last."""

    def __init__(self, model: Model, pool: Tensor, most_tokens: int) -> None:
        self._model, self._sizes = model, graph_sizes(most_tokens)
        self._batch = torch.zeros(_BATCH_INTEGERS, dtype=torch.int32, device=pool.device)
        self.output = pool.new_zeros((self._sizes[-1], model.config.hidden_size), dtype=model.dtype)
        self.out_of_range = self._batch.new_zeros(self._sizes[-1])  # for each sequence
        none = np.empty(0, np.int32)
        step = Step(none, none, none, none, none, none, np.empty(0, DRAW), np.empty(0, EDIT))
        further_rows = [Rows(none, none, none)] * (len(model.heads) - 1)
        nothing = make_batch(step._replace(further_rows=further_rows), model.tilings)
        # Largest first, so that the others fit in its memory. A batch of zeros is safe to run: it writes only slot 0.
        works = {
            size: partial(
                _forward,
                model,
                unpack(self._batch, pad_batch(nothing, size, model.tilings)),
                pool,
                self.output[:size],
                self.out_of_range,
            )
            for size in reversed(self._sizes)
        }
        self._replays = dict(zip(works, model.device.capture(list(works.values())), strict=True))

    def fit(self, batch: Batch[Ints]) -> tuple[int, Ints] | None:
        """The graph that can run this batch, and the batch as it reads it."""
        index = bisect_left(self._sizes, len(batch.tokens))
        if index == len(self._sizes) or len(batch.groups[0].long_parts) or len(batch.observers):
            return None
        packed = pack(pad_batch(batch, self._sizes[index], self._model.tilings))
        return (self._sizes[index], packed) if len(packed) <= _BATCH_INTEGERS else None

    def replay(self, size: int, packed: Ints, tokens: Tensor | None = None) -> None:
        """For the compute stream's work. `tokens` replace the batch's."""
        self._batch[: len(packed)].copy_(self._model.device.compute.upload(packed))
        if tokens is not None:
            self._batch[: len(tokens)].copy_(tokens)
        self._replays[size]()


def _forward(model: Model, batch: Batch[Tensor], pool: Tensor, output: Tensor, out_of_range: Tensor) -> None:
    output.copy_(model.forward(batch, pool, out_of_range))
