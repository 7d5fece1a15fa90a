"""Small steps as captured graphs, one for each of a few sizes and kinds."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from enum import Flag, auto
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvtide.backends.torch.batch import SHORT_TOKENS, Batch, empty_batch, pack, pad_batch, unpack
from kvtide.backends.torch.devices.base import Work
from kvtide.backends.torch.model import Extras, Model
from kvtide.backends.torch.operands import Skipping
from kvtide.contract.step import Ints

MAX_TOKENS = 512  # beyond this, a step outlasts its launches
_BATCH_INTEGERS = 2**22  # enough to list 64 GiB of the usual pages
_OBSERVED_ROWS = 2**24  # a step that observes more also outlasts its launches


def graph_sizes(most_tokens: int) -> list[int]:
    """Padding costs nothing while the weights' reading bounds a step, and at most a quarter after that."""
    sizes = [1, 2, 4, 8, 16, 32, 48, *range(64, 128, 16), *range(128, MAX_TOKENS + 1, 32)]
    return sizes[: bisect_left(sizes, most_tokens) + 1]


class Kind(Flag):
    """What a graph can do beyond decoding. Each adds launches to every layer, so plain steps go without."""

    PROMPTS = auto()
    OBSERVERS = auto()
    GATES = auto()
    READERS = auto()


class Graph(NamedTuple):
    size: int
    kind: Kind


class Outputs(NamedTuple):
    """Of a forward pass, on the device."""

    hidden: Tensor
    out_of_range: Tensor  # for each sequence
    observed: Tensor | None
    gate_logits: Tensor | None  # for each token


class Graphs:
    """All read one batch and write one output, so each replay overwrites the last."""

    def __init__(self, model: Model, pool: Tensor, most_tokens: int, sketches: Tensor | None = None) -> None:
        """Without `sketches`, none is for steps with read budgets."""
        self._model, self._pool, self._sketches, self._sizes = model, pool, sketches, graph_sizes(most_tokens)
        self._batch = torch.zeros(_BATCH_INTEGERS, dtype=torch.int32, device=pool.device)
        most, heads = self._sizes[-1], model.pages[0].layout.shape[:2]
        self._hidden = pool.new_zeros((most, model.config.hidden_size), dtype=model.dtype)
        self._out_of_range = self._batch.new_zeros(most)
        self._observed = pool.new_empty(_OBSERVED_ROWS, dtype=torch.float32)
        self._gate_logits = self._observed.new_zeros((most, *heads))
        self._replays: dict[Graph, Work] = {}
        self._kinds: list[Kind] = []  # the cheapest first
        self._capture([Kind(0), Kind.OBSERVERS, Kind.PROMPTS | Kind.OBSERVERS])
        if sketches is not None:
            self._capture([Kind.READERS, Kind.READERS | Kind.PROMPTS | Kind.OBSERVERS])

    def capture_gates(self) -> None:
        """Once the model has them."""
        self._capture([Kind.GATES, *(kind | Kind.GATES for kind in self._kinds if Kind.PROMPTS in kind)])

    def fit(self, batch: Batch[Ints], num_observed: int, wants_gates: bool) -> tuple[Graph, Ints] | None:
        """The graph that can run this batch, and the batch as it reads it."""
        index = bisect_left(self._sizes, len(batch.tokens))
        has_waves = batch.budgeted and len(batch.budgeted.waves) > 1
        if index == len(self._sizes) or num_observed > _OBSERVED_ROWS or has_waves:
            return None
        needs = Kind(0)
        for kind, is_needed in zip(Kind, (batch.has_prompts, num_observed, wants_gates, batch.budgeted), strict=True):
            needs |= kind if is_needed else Kind(0)
        for kind in self._kinds:
            if needs in kind and (Kind.READERS in kind) == bool(batch.budgeted):
                graph = Graph(self._sizes[index], kind)
                packed = pack(self._pad(batch, graph))
                return (graph, packed) if len(packed) <= _BATCH_INTEGERS else None
        return None

    def replay(self, graph: Graph, packed: Ints, num_observed: int, complete: Callable[[Tensor], None]) -> Outputs:
        """For the compute stream's work. `complete` is given the tokens first. The outputs include the padding."""
        observed = self._observed[:num_observed].zero_() if num_observed else None
        self._model.device.compute.upload(packed, self._batch[: len(packed)])
        complete(self._batch[: graph.size])
        self._replays[graph]()
        return Outputs(self._hidden, self._out_of_range, observed, self._gate_logits)

    def _capture(self, kinds: Iterable[Kind]) -> None:
        kinds = list(dict.fromkeys(kinds))
        # Largest first, so that the others fit in its memory.
        graphs = [Graph(size, kind) for size in reversed(self._sizes) for kind in reversed(kinds)]
        self._batch.zero_()  # a batch of zeros is safe to run: it writes only slot 0
        replays = self._model.device.capture([partial(self._forward, graph, self._view(graph)) for graph in graphs])
        self._replays |= zip(graphs, replays, strict=True)
        self._kinds = sorted({*self._kinds, *kinds}, key=lambda kind: (len(kind), kind.value))

    def _view(self, graph: Graph) -> Batch[Tensor]:
        nothing = empty_batch(self._model.tilings, has_readers=Kind.READERS in graph.kind)
        return unpack(self._batch, self._pad(nothing, graph))

    def _pad(self, batch: Batch[Ints], graph: Graph) -> Batch[Ints]:
        size, kind = graph
        has_prompts, has_observers = Kind.PROMPTS in kind and size > SHORT_TOKENS, Kind.OBSERVERS in kind
        return pad_batch(batch, size, self._model.tilings, has_prompts=has_prompts, has_observers=has_observers)

    def _forward(self, graph: Graph, batch: Batch[Tensor]) -> None:
        (size, kind), sketches = graph, self._sketches
        extras = Extras(
            observed=self._observed if Kind.OBSERVERS in kind else None,
            gate_logits=[] if Kind.GATES in kind else None,
            skipping=(lambda _: Skipping(sketches)) if sketches is not None and Kind.READERS in kind else None,
        )
        self._hidden[:size].copy_(self._model.forward(batch, self._pool, self._out_of_range, extras))
        if extras.gate_logits:
            torch.stack(extras.gate_logits, dim=1, out=self._gate_logits[:size])
