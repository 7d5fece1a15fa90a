import os
from collections.abc import Sequence

import numpy as np

from kvtide.backends.base import HostPool
from kvtide.backends.cpu import _native
from kvtide.backends.cpu.attention import add_groups
from kvtide.backends.cpu.packing import ABSENT, CODES_VERSION, QUANTIZER_VERSION, Packer, pack
from kvtide.backends.cpu.recorder import FEATURES, Recorder
from kvtide.backends.overflow_file import OverflowFile
from kvtide.contract.pages import Halves, Pages
from kvtide.contract.step import Floats, Longs, OverflowReads, Step, StepResult
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.ops import require
from kvtide.models.weights import load_weights
from kvtide.support.errors import KvtideError


def choose_isa() -> str:
    """The fastest instruction set that this processor runs, unless KVTIDE_ISA names another."""
    supported = _native.supported_isas()
    isa = os.environ.get("KVTIDE_ISA", "").strip().lower() or supported[0]
    if isa not in supported:
        raise KvtideError(f"KVTIDE_ISA is {isa!r} but this processor runs only {', '.join(supported)}")
    return isa


class CpuBackend(HostPool):
    """Records the decoder at load. A step is then one native call, sampling included, without the GIL."""

    budget_obstacle = None

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        num_blocks: int,
        *,
        pages: Sequence[Pages] | None = None,
        threads: int = 1,
        quantization: str | None = None,
        isa: str | None = None,
        share_pages: bool = True,
        overflow: OverflowFile | None = None,
    ) -> None:
        require(config, FEATURES, "the cpu backend")
        super().__init__(config.cache, pages, num_blocks, overflow)
        self.isa = isa or choose_isa()
        self.weight_format = f"{quantization}.{QUANTIZER_VERSION}" if quantization else "checkpoint"
        if checkpoint.is_quantized:
            self.weight_format += f".codes.{CODES_VERSION}"
        self._config = config
        pool = self.pool.view(np.uint16).reshape(len(self.pool), self.layout.block_bytes // 2)
        try:
            self._model = _native.Model(self.isa, threads, pool, config.norm_eps)
            add_groups(self._model, config, self.pages, share_pages, may_round=quantization == "w8a8")
        except ValueError as error:
            raise KvtideError(f"the cpu backend cannot run this model ({error}); try --backend reference") from error
        except RuntimeError as error:
            raise KvtideError(f"cannot start {threads} threads ({error}); lower --threads") from error
        recorder = Recorder(self._model, config.norm_eps, self.layout.state)
        packer = Packer(self._model, quantization)
        weights = load_weights(checkpoint, config, packer)
        self._repacked = packer.finish(threads, lambda: f"{checkpoint.digest()} {self.isa}")
        decode(recorder, weights)
        self._gate_inputs = recorder.gate_inputs
        self.weight_bytes = self._model.weight_bytes()

    def load_gates(self, weights: Floats, biases: Floats) -> None:
        for layer, (x, weight, bias) in enumerate(zip(self._gate_inputs, weights, biases, strict=True)):
            matrix = pack(self._model, None, Weight.of(np.ascontiguousarray(weight, np.float32)), "exact")
            self._model.set_gate(layer, x.number, x.gain, matrix, bias)

    def run(self, step: Step) -> StepResult:
        config = self._config
        logits = gate_logits = None
        if step.wants_logits:
            logits = np.empty((len(step.draws), config.vocab_size), np.float32)
        if step.wants_gates:
            gate_logits = np.empty((len(step.tokens), *self.pages[0].layout.shape[:2]), np.float32)
        self._follow_overflow()
        self._check_weights()  # reading a mapped file that was cut short would kill the process
        tokens, logprobs, top_tokens, top_logprobs, out_of_range, reads = self._model.run(
            *step[:6],
            step.draws.view(np.uint8),
            step.edits.view(np.uint8),
            ABSENT if logits is None else logits.reshape(-1),
            step.page_lists,
            step.masks,
            gate_logits,
            step.further_rows,
            step.states,
            step.read_budgets,
            step.spare_blocks,
        )
        self._check_weights()  # before anything that the step computed is sent or stored
        overflow_reads = OverflowReads(*reads) if any(reads) else None
        return StepResult(tokens, logprobs, top_tokens, top_logprobs, gate_logits, logits, out_of_range, overflow_reads)

    @property
    def sketch_bytes(self) -> int:
        """The memory that sketches have taken so far."""
        return self._model.sketch_bytes()

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        super().copy_blocks(copies)
        for source, target in copies:
            self._model.note_copy(source, target)

    def write_block(self, block: int, contents: Halves) -> None:
        super().write_block(block, contents)
        self._model.note_write(block)

    def move_rows(self, sources: Longs, targets: Longs) -> None:
        self._follow_overflow()
        self._model.move_rows(sources, targets)

    def quantize_block(self, halves: Halves, first_position: int, group: int = 0) -> Halves:
        """A float16 pool's block in this pool's format. Any thread may call it, during a step too."""
        block = np.empty(self.pages[group].layout.shape, np.float16)
        self._model.quantize_block(halves.ravel().view(np.uint16), first_position, block.ravel().view(np.uint16), group)
        return block

    def _check_weights(self) -> None:
        if self._repacked:
            self._repacked.check()

    def _follow_overflow(self) -> None:
        if self.overflow:
            first = len(self.pool) - self.overflow.num_blocks
            self._model.set_overflow(first, first + self.overflow.num_reserved)
