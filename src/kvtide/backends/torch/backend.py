"""Runs steps: from a guess that is under way already, from a graph, or operation by operation."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.torch.ahead import Guess, Match, Trust, only_decodes
from kvtide.backends.torch.graphs import Graphs
from kvtide.backends.torch.model import AroundLayer, Extras, Model
from kvtide.backends.torch.overflow import Visit
from kvtide.backends.torch.plan import Plan, make_plan, pack, unpack
from kvtide.backends.torch.pool import Pool
from kvtide.backends.torch.sampling import sample
from kvtide.backends.torch.shelf import Shelf, Slot
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Integers
from kvtide.contract.step import Floats, Ints, Longs, Step, StepResult


@dataclass(frozen=True, kw_only=True)
class Options:
    graph_tokens: int = 0  # steps of at most this many tokens are captured
    looks_ahead: bool = False  # needs graphs
    overflow_blocks: int = 0

    @property
    def spare_blocks(self) -> int:
        """One sequence in BLOCK_TOKENS fills its block in a step. With room for twice as many, few guesses lack one."""
        return 2 + 2 * self.graph_tokens // BLOCK_TOKENS if self.looks_ahead else 0


class _Outputs:
    """Filled by a step's work."""

    def __init__(self) -> None:
        self.tokens = torch.empty(0)  # on the device
        self.host: dict[str, Tensor] = {}


class TorchBackend:
    weight_format = "checkpoint"

    def __init__(self, model: Model, num_blocks: int, options: Options) -> None:
        self.model, self.device, self.pages = model, model.device, model.heads.pages
        self.weight_bytes = model.weight_bytes
        self.memory = Pool(model.device, model.heads, num_blocks, options.spare_blocks, options.overflow_blocks)
        self.steps = Counter[str]()  # by how they ran: ahead, graph or eager
        self._graphs = Graphs(model, self.memory.pages, options.graph_tokens) if options.graph_tokens else None
        self._trust = Trust() if options.looks_ahead else None
        self._guess: Guess | None = None

    def load_gates(self, weights: Floats, biases: Floats) -> None:
        send = partial(torch.tensor, dtype=torch.float32, device=self.device.place)
        self.model.gates = send(weights), send(biases)

    def run(self, step: Step) -> StepResult:
        if step.wants_gates and not self.model.gates:
            raise ValueError("no gates are loaded")
        reads, writes = self._blocks_of(step)
        outputs, match = _Outputs(), self._take_guess(step)
        forward = partial(self._adopt, match, outputs) if match else self._prepare(step, outputs)

        def work(arriving: AroundLayer | None) -> None:
            hidden = forward(arriving)
            if len(step.draws):
                drawn = sample(hidden, self.model.weights.head, step, self.device)
                outputs.tokens = drawn.tokens
                outputs.host |= {name: self.device.download(x) for name, x in drawn._asdict().items() if x is not None}

        is_near = reads.max(initial=0) < self.memory.num_blocks
        # With page lists, any layer may use any page of a block.
        end = self.memory.compute_by_layer(work, reads, writes, may_stream=is_near and not (match or step.page_lists))
        guess = self._look_ahead(step, outputs) if is_near else None
        end.synchronize()
        arrays = {name: tensor.numpy() for name, tensor in outputs.host.items()}
        arrays["out_of_range"] = arrays["out_of_range"][match.rows if match else slice(len(step.token_counts))]
        result = _result(step, arrays, self.model.config.vocab_size)
        if guess:
            guess.step.tokens[:], self._guess = result.tokens, guess
        return result

    def move_rows(self, sources: Longs, targets: Longs) -> None:
        self.memory.move_rows(sources, targets)

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        self.memory.copy_blocks(copies)

    def read_block(self, block: int) -> NDArray[np.float16]:
        return self.memory.read_block(block)

    def write_block(self, block: int, contents: NDArray[np.float16] | Slot) -> None:
        if isinstance(contents, Slot):
            self.memory.arrive(block, contents)
        else:
            self.memory.write_block(block, contents)

    def keep(self, shelf: Shelf, block: int) -> Slot | None:
        """As `read_block`, but without waiting, and for `write_block` alone to read. None if the shelf is full."""
        if slot := shelf.take():
            self.memory.depart(block, slot)
        return slot

    def _blocks_of(self, step: Step) -> tuple[Integers, Integers]:
        """Those that the step reads, and those that it may write."""
        reads, writes = step.block_tables, step.slots[np.repeat(step.row_counts > 0, step.token_counts)] // BLOCK_TOKENS
        if step.page_lists:
            used = np.zeros(len(self.memory.versions), bool)
            for lists in step.page_lists:
                is_used = np.arange(lists.pages.shape[2]) * BLOCK_TOKENS < lists.row_counts[..., None]
                used[lists.pages[is_used] // self.memory.block_pages] = True
            if used[self.memory.num_blocks :].any():
                raise ValueError("page lists cannot point into the overflow")
            reads, writes = (np.concatenate([blocks, np.flatnonzero(used)]) for blocks in (reads, writes))
        return reads, writes

    def _prepare(self, step: Step, outputs: _Outputs) -> Callable[[AroundLayer | None], Tensor]:
        """The forward pass, which gives a row for each draw."""
        visit = Visit(self.memory, step) if step.block_tables.max(initial=0) >= self.memory.num_blocks else None
        plan = make_plan(visit.step if visit else step, self.model.tiling)
        fitted = self._graphs.fit(plan) if self._graphs and not (visit or step.wants_gates) else None

        def forward(arriving: AroundLayer | None) -> Tensor:
            if self._graphs and fitted and not arriving:
                self.steps["graph"] += 1
                self._graphs.replay(*fitted)
                return self._graph_rows(plan.chosen, outputs)
            return self._run_eagerly(step, plan, visit.around_layer if visit else arriving, outputs)

        return forward

    def _run_eagerly(self, step: Step, plan: Plan[Ints], around: AroundLayer | None, outputs: _Outputs) -> Tensor:
        self.steps["eager"] += 1
        device, extras = self.device, Extras(around) if around else Extras()
        if size := sum(lists.pages.size * BLOCK_TOKENS for lists in step.page_lists if lists.num_observers):
            extras = extras._replace(observed=torch.zeros(size, dtype=torch.float32, device=device.place))
        if step.wants_gates:
            extras = extras._replace(gate_logits=[])
        if not len(plan.chosen):  # not every library kernel takes an empty matrix
            plan = plan._replace(chosen=np.zeros(1, np.int32))
        uploaded = unpack(device.compute.upload(pack(plan)), plan)
        out_of_range = uploaded.owners.new_empty(len(step.token_counts))
        hidden = self.model.forward(uploaded, self.memory.pages, out_of_range, extras)
        outputs.host["out_of_range"] = device.download(out_of_range)
        if extras.observed is not None:
            outputs.host["observed"] = device.download(extras.observed)
        if extras.gate_logits:
            outputs.host["gate_logits"] = device.download(torch.stack(extras.gate_logits, dim=1))
        return hidden

    def _graph_rows(self, rows: Integers, outputs: _Outputs) -> Tensor:
        assert self._graphs
        outputs.host["out_of_range"] = self.device.download(self._graphs.out_of_range)
        if np.array_equal(rows, np.arange(len(rows))):
            return self._graphs.output[: len(rows)]
        return self._graphs.output.index_select(0, self.device.compute.upload(rows))

    def _take_guess(self, step: Step) -> Match | None:
        guess, self._guess = self._guess, None
        if not (guess and self._trust):
            return None
        match = guess.match(step)
        self._trust.observe(match is not None)
        return match if guess.was_run else None

    def _adopt(self, match: Match, outputs: _Outputs, _: AroundLayer | None) -> Tensor:
        self.steps["ahead"] += 1
        if len(match.spares):
            blocks, upload = self.memory.blocks, self.device.compute.upload
            self.device.kernels.copy(blocks, upload(match.spares), blocks, upload(match.targets))
        return self._graph_rows(match.rows, outputs)

    def _look_ahead(self, step: Step, outputs: _Outputs) -> Guess | None:
        if not (self._trust and (graphs := self._graphs) and only_decodes(step)):
            return None
        guess = Guess(step, self.memory)
        if guess.fits and self._trust.is_enough and (fitted := graphs.fit(make_plan(guess.step, self.model.tiling))):
            self.memory.compute(lambda: graphs.replay(*fitted, outputs.tokens), guess.reads, guess.writes)
            guess.was_run = True
        return guess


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
