"""How a GPU's memory is shared between the weights, a step's work, the tiers on it and the pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.devices.base import Work
from kvtide.backends.torch.model import Model
from kvtide.backends.torch.pending import is_out_of_memory
from kvtide.contract.layout import blocks_for
from kvtide.contract.step import DRAW, EDIT, Rows, States, Step
from kvtide.support.errors import KvtideError, StepMemoryError, first_line
from kvtide.support.sizes import format_size

RESERVED_BYTES = 512 * 2**20  # for what the profiling step does not show: graphs, split contexts, moves, page scores
_USABLE_SHARE = 0.97  # about what the driver and our context leave of an idle card


class MemoryStats(Protocol):
    def free_and_total_bytes(self) -> tuple[int, int]: ...

    def peak_bytes(self, work: Work) -> int: ...


class GpuMemoryBudget:
    """A share of the device's whole memory, or what is free of it if that is less."""

    def __init__(self, stats: MemoryStats, utilization: float) -> None:
        self._stats, self._utilization = stats, utilization
        self._free, self._total = stats.free_and_total_bytes()
        self._allowed = min(self._free, int(utilization * self._total))

    def require(self, needs: dict[str, int]) -> None:
        """`needs` names each part."""
        if (total := sum(needs.values())) > self._allowed:
            parts = ", ".join(f"{format_size(size)} for {name}" for name, size in needs.items() if size)
            free = f"{format_size(self._free)} of its {format_size(self._total)} are free"
            if total <= self._free:
                lack = (
                    f"has {format_size(self._allowed)}: {free}, and --gpu-memory-utilization is {self._utilization:g}"
                )
                remedy = "raise that, or ask for less"
            elif total <= self._total * _USABLE_SHARE:
                lack, remedy = f"is too full: only {free}", "stop what else uses it, or ask for less"
            else:
                lack, remedy = f"is too small: {free}", "ask for less, as with --quantization, or use a larger one"
            raise KvtideError(f"the GPU needs {format_size(total)} ({parts}) but {lack}; {remedy}")

    def size_pool(
        self, model: Model, max_tokens: int, others: dict[str, int], asked: int | None, block_bytes: int
    ) -> int:
        """The pool's blocks of that cost each, once the weights are loaded. `others` are still to be allocated."""
        held = self._free - self._stats.free_and_total_bytes()[0]
        needs = {"the weights": held, "a step": self._profile(model, max_tokens) + RESERVED_BYTES, **others}
        self.require(needs | {"--kv-cache-memory-bytes" if asked else "one block": asked or block_bytes})
        return (asked or self._allowed - sum(needs.values())) // block_bytes

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, StepMemoryError) as error:
            if not is_out_of_memory(error):
                if "CUDA" not in str(error):
                    raise
                raise KvtideError(
                    f"the GPU failed at start ({first_line(error)}); check it with nvidia-smi, or use --backend cpu"
                ) from error
            free, total = self._stats.free_and_total_bytes()
            raise KvtideError(
                f"the GPU ran out of memory at start, with {format_size(free)} of {format_size(total)} free; "
                "lower --max-num-batched-tokens or --gpu-memory-utilization, or stop what else uses it"
            ) from error

    def _profile(self, model: Model, num_tokens: int) -> int:
        """The largest step: a whole prompt chunk, with the dearest kind of draw at every token."""
        rows, counts = np.arange(num_tokens, dtype=np.int32), np.array([num_tokens], np.int32)
        blocks = np.arange(blocks_for(num_tokens), dtype=np.int32)
        draws = np.zeros(num_tokens, DRAW)
        for name, value in {
            "token_index": rows,
            "forced": -1,
            "num_logprobs": 1,
            "num_edits": 1,
            "top_p": 0.5,
            "temperature": 1,
        }.items():
            draws[name] = value
        step = Step(np.zeros_like(rows), rows, rows, counts, counts, blocks, draws, np.ones(num_tokens, EDIT))
        # Its results are not used, so all groups share their blocks, and no state is kept.
        none = np.full(num_tokens, -1, np.int32)
        step = step._replace(
            further_rows=[Rows(rows, counts, blocks)] * (len(model.heads) - 1),
            states=States(np.empty((0, model.layout.state.num_blocks), np.int32), none[:1], none),
        )
        backend = TorchBackend(model, len(blocks), Options())
        return self._stats.peak_bytes(lambda: backend.submit(step).result())
