"""Runs steps: from a graph, or operation by operation."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.torch.batch import Batch, make_batch, pack, rows_of, unpack, visible_blocks
from kvtide.backends.torch.blocks.overflow import LayerStreamer
from kvtide.backends.torch.blocks.pool import Pool, Uses
from kvtide.backends.torch.blocks.sketches import SketchStore
from kvtide.backends.torch.devices.base import Event
from kvtide.backends.torch.graphs import Graphs
from kvtide.backends.torch.model import AroundLayer, Extras, Model
from kvtide.backends.torch.operands import Skipping
from kvtide.backends.torch.readers import Reading
from kvtide.backends.torch.sampling import sample
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Integers
from kvtide.contract.step import Floats, Ints, Step, StepResult

_NO_ROOM = (
    "the GPU's pool has taken the memory that sketches need; start with --kv-read-budget, which changes no other "
    "request if it is as large as the context"
)


@dataclass(frozen=True, kw_only=True)
class Options:
    graph_tokens: int = 0  # steps of at most this many tokens are captured
    overflow_blocks: int = 0
    has_sketches: bool = False  # from the start. A CPU can do without, and makes room at the first read budget


class PendingStep:
    """Filled by the step's work."""

    end: Event

    def __init__(self, step: Step, vocab_size: int) -> None:
        self.step, self._vocab_size = step, vocab_size
        self.tokens = torch.empty(0)  # on the device
        self.host: dict[str, Tensor] = {}

    def result(self) -> StepResult:
        self.end.synchronize()
        return _result(self.step, {name: tensor.numpy() for name, tensor in self.host.items()}, self._vocab_size)


class TorchBackend:
    def __init__(self, model: Model, num_blocks: int, options: Options, overflow: OverflowFile | None = None) -> None:
        """Without `overflow`, the overflow's blocks are in pinned memory."""
        self.model, self.device, self.pages, self.layout = model, model.device, model.pages, model.layout
        self.weight_bytes, self.weight_format = model.weight_bytes, model.weight_format
        self.blocks = Pool(model.device, model.layout, model.heads[0], num_blocks, options.overflow_blocks, overflow)
        self.steps = Counter[str]()  # by how they ran: graph or eager
        sketches = self._sketches().words if options.has_sketches else None
        self._graphs = (
            Graphs(model, self.blocks.pages, options.graph_tokens, sketches) if options.graph_tokens else None
        )
        self.budget_obstacle = _NO_ROOM if self.device.is_gpu and not options.has_sketches else None
        self.overlaps = self.device.is_gpu
        self._last: PendingStep | None = None

    def load_gates(self, weights: Floats, biases: Floats) -> None:
        send = partial(torch.tensor, dtype=torch.float32, device=self.device.place)
        self.model.gates = send(weights), send(biases)

    def submit(self, step: Step) -> PendingStep:
        if step.wants_gates and not self.model.gates:
            raise ValueError("no gates are loaded")
        if self.layout.state_arrays and not step.states:
            raise ValueError("the model has recurrent state, but the step has none")
        if step.drawn is not None and not (self._last and step.drawn.max() < len(self._last.step.draws)):
            raise ValueError("the last step has no such draw")
        uses, is_far = self._blocks_of(step)
        outputs = PendingStep(step, self.model.config.vocab_size)
        reading = None
        if step.read_budgets and step.read_budgets.pages.any():
            reading = Reading(step, partial(self._sketches().stale, written=uses.written))
        forward = self._prepare(step, is_far, reading, outputs)

        def work(arriving: AroundLayer | None) -> None:
            hidden = forward(arriving)
            if len(step.draws):
                drawn = sample(hidden, self.model.weights.head, step, self.device, self.model.config.logit_cap)
                outputs.tokens = drawn.tokens
                outputs.host |= {name: self.device.download(x) for name, x in drawn._asdict().items() if x is not None}

        outputs.end = self.blocks.compute_by_layer(work, uses)
        if reading:
            self._sketches().is_current[step.block_tables[reading.stale]] = True
        self._last = outputs
        return outputs

    def _sketches(self) -> SketchStore:
        pool = self.blocks
        if not pool.sketches:
            pool.sketches = SketchStore(self.device, self.model.heads[0], pool.num_blocks + pool.num_overflow)
        return pool.sketches

    def _blocks_of(self, step: Step) -> tuple[Uses, bool]:
        """Those that the step touches, and whether some are in the overflow."""
        pool, counts, reads, writes = self.blocks, step.token_counts, list[Integers](), list[Integers]()
        for rows, group in zip(rows_of(step), self.layout.groups, strict=True):
            reads.append(visible_blocks(rows, counts, group.window)[0])
            writes.append(rows.slots[np.repeat(rows.row_counts > 0, counts)] // BLOCK_TOKENS)
        if states := step.states:
            sources, targets = (states.blocks[at[at >= 0]].ravel() for at in (states.sources, states.targets))
            reads += sources, targets
            writes.append(targets)
        if step.page_lists:  # any layer may use any page of their blocks
            used = np.zeros(pool.num_blocks + pool.num_overflow, bool)
            for lists in step.page_lists:
                is_used = np.arange(lists.pages.shape[2]) * BLOCK_TOKENS < lists.row_counts[..., None]
                used[lists.pages[is_used & (lists.pages >= 0)] // pool.block_pages] = True
            reads.append(np.flatnonzero(used))
            writes.append(reads[-1])
        first, others = reads[0], np.concatenate([reads[0][:0], *reads[1:]])
        if min(first.min(initial=0), others.min(initial=0)) < 0:
            raise ValueError("the step reads a block that it lacks")
        if others.max(initial=0) >= pool.num_blocks:
            raise ValueError("only the first group's block tables may point into the overflow")
        if first.max(initial=0) >= pool.num_blocks:
            return Uses(np.concatenate([first, others]), first[:0], np.concatenate(writes)), True
        return Uses(others, first, np.concatenate(writes)), False

    def _prepare(
        self, step: Step, is_far: bool, reading: Reading | None, outputs: PendingStep
    ) -> Callable[[AroundLayer | None], Tensor]:
        """The forward pass, which gives a row for each draw."""
        config, last, streamer, extras = self.model.config, self._last, None, Extras()
        if is_far:
            may_leave_out = reading and all(map(config.attends_to_all, config.groups[0].mixers))
            streamer = LayerStreamer(self.blocks, step, reading.is_optional if reading and may_leave_out else None)
        batch = make_batch(streamer.step if streamer else step, self.model.tilings)
        if reading:
            batch, words = reading.add_to(batch, self.model.tilings[0]), self._sketches().words
            extras = Extras(skipping=lambda layer: Skipping(words, streamer.far_pages(layer) if streamer else None))
        fitted = self._graphs.fit(batch) if self._graphs and not (streamer or step.wants_gates) else None

        def forward(arriving: AroundLayer | None) -> Tensor:
            tokens = None
            if last and step.drawn is not None:
                tokens = last.tokens.index_select(0, self.device.compute.upload(step.drawn))
            if self._graphs and fitted and not arriving:
                self.steps["graph"] += 1
                self._graphs.replay(*fitted, tokens)
                return self._graph_rows(batch.chosen, len(step.token_counts), outputs)
            around = streamer.around_layer if streamer else arriving or extras.around_layer
            return self._run_eagerly(step, batch, tokens, extras._replace(around_layer=around), outputs)

        return forward

    def _run_eagerly(
        self, step: Step, batch: Batch[Ints], tokens: Tensor | None, extras: Extras, outputs: PendingStep
    ) -> Tensor:
        self.steps["eager"] += 1
        device = self.device
        if size := sum(lists.pages.size * BLOCK_TOKENS for lists in step.page_lists if lists.num_observers):
            extras = extras._replace(observed=torch.zeros(size, dtype=torch.float32, device=device.place))
        if step.wants_gates:
            extras = extras._replace(gate_logits=[])
        if not len(batch.chosen):  # not every library kernel takes an empty matrix
            batch = batch._replace(chosen=np.zeros(1, np.int32))
        uploaded = unpack(device.compute.upload(pack(batch)), batch)
        if tokens is not None:
            uploaded.tokens.copy_(tokens)
        out_of_range = uploaded.owners.new_empty(len(step.token_counts))
        hidden = self.model.forward(uploaded, self.blocks.pages, out_of_range, extras)
        outputs.host["out_of_range"] = device.download(out_of_range)
        if extras.observed is not None:
            outputs.host["observed"] = device.download(extras.observed)
        if extras.gate_logits:
            outputs.host["gate_logits"] = device.download(torch.stack(extras.gate_logits, dim=1))
        return hidden

    def _graph_rows(self, rows: Integers, num_sequences: int, outputs: PendingStep) -> Tensor:
        assert self._graphs
        outputs.host["out_of_range"] = self.device.download(self._graphs.out_of_range[:num_sequences])
        if np.array_equal(rows, np.arange(len(rows))):
            return self._graphs.output[: len(rows)]
        return self._graphs.output.index_select(0, self.device.compute.upload(rows))


def _result(step: Step, arrays: dict[str, NDArray[Any]], vocab_size: int) -> StepResult:
    """Copies, which give the pinned memory back."""
    if "observed" in arrays:
        start = 0
        for lists in step.page_lists:
            size = lists.pages.size * BLOCK_TOKENS * (lists.num_observers > 0)
            if size and lists.attention is not None:
                lists.attention[:] += arrays["observed"][start : start + size].reshape(lists.attention.shape)
            start += size
    count, width = len(step.draws), int(step.draws["num_logprobs"].max(initial=0))
    tops = np.zeros((count, width), np.int32), np.zeros((count, width), np.float32)
    for top, name in zip(tops, ("top_tokens", "top_logprobs"), strict=True):
        if name in arrays:
            top[:, : arrays[name].shape[1]] = arrays[name]
    return StepResult(
        arrays.get("tokens", np.zeros(count)).astype(np.int32),
        arrays.get("logprobs", np.zeros(count)).astype(np.float32),
        *tops,
        gate_logits=arrays["gate_logits"].copy() if step.wants_gates else None,
        logits=arrays.get("logits", np.zeros((0, vocab_size))).astype(np.float32) if step.wants_logits else None,
        out_of_range=np.flatnonzero(arrays["out_of_range"]).tolist(),
    )
