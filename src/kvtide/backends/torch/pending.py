"""A step from its submission to its result."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import OutOfMemoryError, Tensor

from kvtide.backends.torch.devices.base import Event
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import PageLists, Step, StepResult
from kvtide.support.errors import StepMemoryError

logger = logging.getLogger(__name__)


def is_out_of_memory(error: Exception) -> bool:
    """Only torch's GPU allocator has a class for this. Its CPU's, CUDA, cuBLAS and Triton's loader have words."""
    has_words = re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error))
    return isinstance(error, MemoryError | OutOfMemoryError | StepMemoryError) or bool(has_words)


def num_observed(lists: PageLists) -> int:
    return lists.pages.size * BLOCK_TOKENS if lists.num_observers else 0


class PendingStep:
    """Filled by the step's work."""

    end: Event

    def __init__(self, step: Step, vocab_size: int) -> None:
        self.step, self._vocab_size = step, vocab_size
        self.hidden: Tensor | None = None  # on the device, until it has drawn
        self.tokens: Tensor | None = None  # on the device, as in `Drawn`
        self.host: dict[str, Tensor] = {}
        self.has_failed = False

    @contextmanager
    def surviving_exhaustion(self) -> Iterator[None]:
        """Any other error may have spoiled the device's context, and so is left to end the engine."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            logger.error("a step of %d tokens ran out of memory: %s", len(self.step.tokens), str(error))
            self.has_failed, self.hidden = True, None

    def result(self) -> StepResult:
        """Copies, which give the pinned memory back."""
        self.end.synchronize()
        step, arrays, self.host = self.step, {name: tensor.numpy() for name, tensor in self.host.items()}, {}
        if self.has_failed:
            raise StepMemoryError(
                "the server ran out of memory while it computed this request; try again, and if that recurs, lower its "
                "--gpu-memory-utilization or --max-num-batched-tokens, or stop what else uses its device"
            )
        start = 0
        for lists in step.page_lists:
            if (size := num_observed(lists)) and lists.attention is not None:
                lists.attention[:] += arrays["observed"][start : start + size].reshape(lists.attention.shape)
            start += size
        shape = len(step.draws), 1 + int(step.draws["num_logprobs"].max(initial=0))
        tokens = arrays["tokens"].copy() if "tokens" in arrays else np.zeros(shape, np.int32)
        logprobs = arrays["logprobs"].copy() if "logprobs" in arrays else np.zeros(shape, np.float32)
        logits = arrays.get("logits", np.zeros((0, self._vocab_size))).astype(np.float32) if step.wants_logits else None
        return StepResult(
            tokens[:, 0],
            logprobs[:, 0],
            tokens[:, 1:],
            logprobs[:, 1:],
            gate_logits=arrays["gate_logits"].copy() if step.wants_gates else None,
            logits=logits,
            out_of_range=np.flatnonzero(arrays["out_of_range"]).tolist(),
        )
