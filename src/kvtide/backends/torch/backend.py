"""Runs steps: from a graph, or operation by operation."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.torch.batch import Batch, make_batch, pack, rows_of, unpack, visible_blocks
from kvtide.backends.torch.blocks.overflow import LayerStreamer
from kvtide.backends.torch.blocks.pool import Pool, Uses
from kvtide.backends.torch.blocks.sketches import SketchStore
from kvtide.backends.torch.graphs import Graphs, Outputs
from kvtide.backends.torch.model import AroundLayer, Extras, Model
from kvtide.backends.torch.operands import Skipping
from kvtide.backends.torch.pending import PendingStep, num_observed
from kvtide.backends.torch.readers import Reading
from kvtide.backends.torch.sampling import sample
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Integers
from kvtide.contract.step import Floats, Ints, Step

_NO_ROOM = (
    "the GPU's pool has taken the memory that sketches need; start with --kv-read-budget, which changes no other "
    "request if it is as large as the context"
)


@dataclass(frozen=True, kw_only=True)
class Options:
    graph_tokens: int = 0  # steps of at most this many tokens are captured
    overflow_blocks: int = 0
    has_sketches: bool = False  # from the start. A CPU can do without, and makes room at the first read budget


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
        self._last_drawing: PendingStep | None = None

    def load_gates(self, weights: Floats, biases: Floats) -> None:
        send = partial(torch.tensor, dtype=torch.float32, device=self.device.place)
        self.model.gates = send(weights), send(biases)
        if self._graphs:
            self._graphs.capture_gates()

    def submit(self, step: Step) -> PendingStep:
        if step.wants_gates and not self.model.gates:
            raise ValueError("no gates are loaded")
        if self.layout.state_arrays and not step.states:
            raise ValueError("the model has recurrent state, but the step has none")
        last = self._last_drawing
        if step.drawn is not None and not (last and step.drawn.max() < len(last.step.draws)):
            raise ValueError("the last step has no such draw")
        uses, is_far = self._blocks_of(step)
        pending = self._last = PendingStep(step, self.model.config.vocab_size)
        self._last_drawing = pending if len(step.draws) else last
        forward: Callable[[AroundLayer | None], Outputs] | None = None
        reading = None
        if step.read_budgets and step.read_budgets.pages.any():
            reading = Reading(step, partial(self._sketches().stale, written=uses.written))
        with pending.surviving_exhaustion():
            forward = self._prepare(step, is_far, reading, last)

        def work(arriving: AroundLayer | None) -> None:
            if forward is not None:
                with pending.surviving_exhaustion():
                    self._keep(forward(arriving), pending)
            if pending.has_failed and is_far:  # layers may still be on their way back to blocks that it will give up
                self.device.compute.wait(self.device.copies.record())
            if not step.draws_later:
                self._draw(step, pending)

        pending.end = self.blocks.compute_by_layer(work, uses)
        if reading and not pending.has_failed:
            self._sketches().is_current[step.block_tables[reading.stale]] = True
        return pending

    def draw(self, step: Step) -> None:
        if not (self._last and self._last.step.draws_later):
            raise ValueError("the last step has had its draws")
        self._last.step = step
        self.device.compute.submit(partial(self._draw, step, self._last))
        self._last.end = self.device.compute.record()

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
            reads.append(self._listed_blocks(step))
            writes.append(reads[-1])
        first, others = reads[0], np.concatenate([reads[0][:0], *reads[1:]])
        if min(first.min(initial=0), others.min(initial=0)) < 0:
            raise ValueError("the step reads a block that it lacks")
        if others.max(initial=0) >= pool.num_blocks:
            raise ValueError("only the first group's block tables may point into the overflow")
        if first.max(initial=0) >= pool.num_blocks:
            return Uses(np.concatenate([first, others]), first[:0], np.concatenate(writes)), True
        return Uses(others, first, np.concatenate(writes)), False

    def _listed_blocks(self, step: Step) -> Integers:
        if step.listed_blocks:
            return np.array(step.listed_blocks)
        used = [
            each.pages[(np.arange(each.pages.shape[2]) * BLOCK_TOKENS < each.row_counts[..., None]) & (each.pages >= 0)]
            for each in step.page_lists
        ]
        return np.unique(np.concatenate(used) // self.blocks.block_pages)

    def _prepare(
        self, step: Step, is_far: bool, reading: Reading | None, last: PendingStep | None
    ) -> Callable[[AroundLayer | None], Outputs]:
        """The forward pass, whose `hidden` has a row for each draw."""
        config, streamer, extras = self.model.config, None, Extras(gate_logits=[] if step.wants_gates else None)
        if is_far:
            may_leave_out = reading and all(map(config.attends_to_all, config.groups[0].mixers))
            streamer = LayerStreamer(self.blocks, step, reading.is_optional if reading and may_leave_out else None)
        batch = make_batch(streamer.step if streamer else step, self.model.tilings)
        if reading:
            batch, words = reading.add_to(batch, self.model.tilings[0]), self._sketches().words
            extras = extras._replace(
                skipping=lambda layer: Skipping(words, streamer.far_pages(layer) if streamer else None)
            )
        size = sum(map(num_observed, step.page_lists))
        fitted = self._graphs.fit(batch, size, step.wants_gates) if self._graphs and not streamer else None

        def complete(tokens: Tensor) -> None:
            # If the last step has failed, so have those who wait for its tokens.
            if step.drawn is not None and last and last.tokens is not None:
                self.device.kernels.take_drawn(tokens, self.device.compute.upload(step.drawn), last.tokens)

        def forward(arriving: AroundLayer | None) -> Outputs:
            if self._graphs and fitted and not arriving:
                self.steps["graph"] += 1
                outputs = self._graphs.replay(*fitted, size, complete)
                return outputs._replace(hidden=self._select(outputs.hidden, batch.chosen))
            self.steps["eager"] += 1
            around = streamer.around_layer if streamer else arriving or extras.around_layer
            observed = torch.zeros(size, dtype=torch.float32, device=self.device.place) if size else None
            own = extras._replace(around_layer=around, observed=observed)
            return self._run_eagerly(batch, len(step.token_counts), complete, own)

        return forward

    def _run_eagerly(
        self, batch: Batch[Ints], num_sequences: int, complete: Callable[[Tensor], None], extras: Extras
    ) -> Outputs:
        if not len(batch.chosen):  # not every library kernel takes an empty matrix
            batch = batch._replace(chosen=np.zeros(1, np.int32))
        uploaded = unpack(self.device.compute.upload(pack(batch)), batch)
        complete(uploaded.tokens)
        out_of_range = uploaded.owners.new_empty(num_sequences)
        hidden = self.model.forward(uploaded, self.blocks.pages, out_of_range, extras)
        gate_logits = torch.stack(extras.gate_logits, dim=1) if extras.gate_logits else None
        return Outputs(hidden, out_of_range, extras.observed, gate_logits)

    def _keep(self, outputs: Outputs, pending: PendingStep) -> None:
        step, download = pending.step, self.device.download
        pending.hidden = outputs.hidden if len(step.draws) else None
        pending.host["out_of_range"] = download(outputs.out_of_range[: len(step.token_counts)])
        if outputs.observed is not None:
            pending.host["observed"] = download(outputs.observed)
        if outputs.gate_logits is not None and step.wants_gates:
            pending.host["gate_logits"] = download(outputs.gate_logits[: len(step.tokens)])

    def _draw(self, step: Step, pending: PendingStep) -> None:
        hidden, pending.hidden, model = pending.hidden, None, self.model
        if hidden is None or pending.has_failed:
            return
        with pending.surviving_exhaustion():
            drawn = sample(hidden, model.weights.head, step, self.device, model.config.logit_cap)
            pending.tokens = drawn.tokens
            pending.host |= {name: self.device.download(x) for name, x in drawn._asdict().items() if x is not None}

    def _select(self, hidden: Tensor, rows: Ints) -> Tensor:
        if np.array_equal(rows, np.arange(len(rows))):
            return hidden[: len(rows)]
        return hidden.index_select(0, self.device.compute.upload(rows))
