"""Decoding steps as captured graphs, one for each of a few batch sizes."""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtide.backends.torch.batch import Batch, Budgeted, Readers, make_batch, pack, pad_batch, unpack
from kvtide.backends.torch.model import Extras, Model
from kvtide.backends.torch.operands import Skipping
from kvtide.contract.step import DRAW, EDIT, Ints, Rows, Step

MAX_TOKENS = 512  # beyond this, a step outlasts its launches
_BATCH_INTEGERS = 2**22


def graph_sizes(most_tokens: int) -> list[int]:
    """Padding costs nothing while the weights' reading bounds a step, and at most a quarter after that."""
    sizes = [1, 2, 4, 8, 16, 32, 48, *range(64, 128, 16), *range(128, MAX_TOKENS + 1, 32)]
    return sizes[: bisect_left(sizes, most_tokens) + 1]


class Graph(NamedTuple):
    size: int
    has_readers: bool


class Graphs:
    """All read one batch and write one output, so each replay overwrites the last."""

    def __init__(self, model: Model, pool: Tensor, most_tokens: int, sketches: Tensor | None = None) -> None:
        """With `sketches`, each size has a second graph, for steps with read budgets."""
        self._model, self._sizes = model, graph_sizes(most_tokens)
        self._batch = torch.zeros(_BATCH_INTEGERS, dtype=torch.int32, device=pool.device)
        self.output = pool.new_zeros((self._sizes[-1], model.config.hidden_size), dtype=model.dtype)
        self.out_of_range = self._batch.new_zeros(self._sizes[-1])  # for each sequence
        none = np.empty(0, np.int32)
        step = Step(none, none, none, none, none, none, np.empty(0, DRAW), np.empty(0, EDIT))
        further_rows = [Rows(none, none, none)] * (len(model.heads) - 1)
        nothing = make_batch(step._replace(further_rows=further_rows), model.tilings)
        kinds = [(nothing, Extras())]
        if sketches is not None:
            budgeted = Budgeted(np.zeros(2, np.int32), nothing.groups[0], (Readers(none, none, none, none, none),))
            kinds.append((nothing._replace(budgeted=budgeted), Extras(skipping=lambda _: Skipping(sketches))))
        # Largest first, so that the others fit in its memory. A batch of zeros is safe to run: it writes only slot 0.
        works = {
            Graph(size, bool(batch.budgeted)): partial(
                _forward,
                model,
                unpack(self._batch, pad_batch(batch, size, model.tilings)),
                pool,
                self.output[:size],
                self.out_of_range,
                extras,
            )
            for size in reversed(self._sizes)
            for batch, extras in reversed(kinds)
        }
        self._replays = dict(zip(works, model.device.capture(list(works.values())), strict=True))

    def fit(self, batch: Batch[Ints]) -> tuple[Graph, Ints] | None:
        """The graph that can run this batch, and the batch as it reads it."""
        index = bisect_left(self._sizes, len(batch.tokens))
        if index == len(self._sizes) or len(batch.groups[0].long_parts) or len(batch.observers):
            return None
        graph = Graph(self._sizes[index], bool(batch.budgeted))
        if graph not in self._replays or (batch.budgeted and len(batch.budgeted.waves) > 1):
            return None
        packed = pack(pad_batch(batch, graph.size, self._model.tilings))
        return (graph, packed) if len(packed) <= _BATCH_INTEGERS else None

    def replay(self, graph: Graph, packed: Ints, tokens: Tensor | None = None) -> None:
        """For the compute stream's work. `tokens` replace the batch's."""
        self._batch[: len(packed)].copy_(self._model.device.compute.upload(packed))
        if tokens is not None:
            self._batch[: len(tokens)].copy_(tokens)
        self._replays[graph]()


def _forward(
    model: Model, batch: Batch[Tensor], pool: Tensor, output: Tensor, out_of_range: Tensor, extras: Extras
) -> None:
    output.copy_(model.forward(batch, pool, out_of_range, extras))
