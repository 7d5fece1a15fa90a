"""Chooses the backend, refuses the flags that it lacks, and builds it with its pool."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.reference import ReferenceBackend
from kvtide.backends.torch.devices import opening, probe
from kvtide.backends.torch.devices.monitor import GpuMonitor
from kvtide.contract.backend import Backend
from kvtide.contract.layout import CacheLayout
from kvtide.contract.pages import Pages
from kvtide.kv.snapshots.layout import blocks_for_sequence
from kvtide.kv.tiers.base import Tier
from kvtide.kv.tiers.memory import MemoryTier
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.runtime.codecs import GroupQuantizer
from kvtide.runtime.memory import (
    expected_weight_bytes,
    find_sketch_obstacle,
    memory_beside,
    require_one_sequence,
    size_overflow,
    size_pool,
)
from kvtide.settings import Settings, flag
from kvtide.support import host
from kvtide.support.errors import KvtideError

GPU_BATCHED_TOKENS = 2048  # a GPU needs this many in a step to be busy, and takes a few dozen milliseconds over them
THREAD_FLOPS = 100e9  # a guess; it only decides between loading and recomputing until a prefill is timed

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """What a backend is built for."""

    settings: Settings
    config: ModelConfig
    checkpoint: Checkpoint
    layout: CacheLayout  # in the pool's format
    max_model_len: int
    tiers: list[Tier]
    codec_bytes: int  # of host memory
    memory_share: float
    has_gates: bool = False

    @property
    def context_blocks(self) -> int:
        """That one sequence of the greatest length needs."""
        return blocks_for_sequence(self.layout, self.max_model_len, self.max_model_len)

    @property
    def block_cost(self) -> int:
        """In bytes of the pool's size. Under the operator's read budget, that covers a block's sketches too."""
        return self.layout.block_bytes + self.config.sketch_bytes * bool(self.settings.kv_read_budget)

    def size_host_pool(self, weight_bytes: int) -> int:
        num_blocks = size_pool(
            self.settings,
            block_bytes=self.block_cost,
            context_blocks=self.context_blocks,
            weight_bytes=weight_bytes,
            available=memory_beside(self.tiers) - self.codec_bytes,
            share=self.memory_share,
        )
        require_one_sequence(self.layout, num_blocks, self.max_model_len)
        return num_blocks


@dataclass(frozen=True, kw_only=True)
class LoadedBackend:
    backend: Backend
    num_blocks: int
    overflow_blocks: int
    threads: int | None
    isa: str
    flops: float
    spare_cores: int = 0  # that its steps leave idle
    resize_overflow: Callable[[int], None] | None = None
    caches_pages: bool = False  # of the overflow, in `Step.spare_blocks`
    quantizer: GroupQuantizer | None = None  # faster than NumPy's
    gpu: GpuMonitor | None = None
    budget_obstacle: str | None = None  # beside the backend's own


def choose_backend(settings: Settings, tiers: Sequence[Tier]) -> Settings:
    """If torch is to compute, the result names it and its device."""
    backend, device = settings.backend, settings.device
    has_gpu_tier = any(isinstance(tier, MemoryTier) and tier.is_on_gpu for tier in tiers)
    if backend in ("auto", "torch") and device is None and probe.count_gpus():
        if obstacle := opening.find_obstacle("cuda"):
            if has_gpu_tier:
                raise KvtideError(f"a tier with device=cuda needs the GPU, which {obstacle}")
            logger.warning("running on the CPU: the GPU %s", obstacle)
        else:
            device = "cuda"
    is_gpu = device not in (None, "cpu")
    if backend == "auto":
        backend = "torch" if is_gpu else "cpu"
    if backend == "torch" and is_gpu:
        _refuse({"threads": settings.threads}, "the torch backend on a GPU", "use --backend cpu")
        settings = settings.reported()
    else:
        _refuse({"device": device if is_gpu else None}, f"the {backend} backend", "use --backend torch")
        # A CPU computes in float32, which holds whatever 16 bits do.
        idle = [f"--dtype {settings.dtype}"] * (settings.dtype not in ("auto", "float32"))
        settings = settings.reported(*idle, *["--gpu-memory-utilization"] * bool(settings.gpu_memory_utilization))
        settings = settings.model_copy(update={"dtype": "auto"}) if idle else settings
    if backend == "torch" and settings.quantization == "w8a8":
        raise KvtideError("--quantization w8a8 is not for the torch backend; use --quantization int8, or --backend cpu")
    if backend == "reference":
        lacks = {"quantization": settings.quantization, "threads": settings.threads}
        _refuse(lacks, "the reference backend", "use --backend cpu")
    if not is_gpu and has_gpu_tier:
        raise KvtideError("a tier with device=cuda needs a model on the GPU; leave that out or use --device cuda")
    if backend == "cpu":
        return settings
    changes: dict[str, object] = {"backend": backend, "device": device or "cpu"} if backend == "torch" else {}
    if not is_gpu and "speculate" not in settings.model_fields_set:  # a CPU's libraries round a row by its batch
        changes["speculate"] = 0
    if is_gpu and "max_num_batched_tokens" not in settings.model_fields_set:
        changes["max_num_batched_tokens"] = GPU_BATCHED_TOKENS
    return settings.model_copy(update=changes)


def prepare_host_backend(wanted: BackendConfig) -> Callable[[Sequence[Pages]], LoadedBackend]:
    """Refuses what does not fit. What it returns reads the weights."""
    from kvtide.backends.cpu.backend import CpuBackend  # a GPU serves without the native module

    settings, config, checkpoint = wanted.settings, wanted.config, wanted.checkpoint
    num_blocks = wanted.size_host_pool(weight_bytes := expected_weight_bytes(settings, checkpoint))
    overflow_blocks, overflow = size_overflow(settings, wanted.layout, num_blocks, wanted.max_model_len), None
    spare = memory_beside(wanted.tiers) - wanted.codec_bytes - weight_bytes - num_blocks * wanted.layout.block_bytes
    obstacle = find_sketch_obstacle(settings, (num_blocks + overflow_blocks) * config.sketch_bytes, spare)
    if settings.kv_overflow == "memory" and not Path("memory").is_dir():
        raise KvtideError("--kv-overflow memory is for a GPU; give a folder, or raise --kv-cache-memory-bytes")
    if settings.kv_overflow:
        overflow = OverflowFile(settings.kv_overflow, overflow_blocks, wanted.layout.block_bytes)

    def build(pages: Sequence[Pages]) -> LoadedBackend:
        backend: Backend
        if settings.backend == "reference":
            backend = ReferenceBackend(config, checkpoint, num_blocks, pages=pages, overflow=overflow)
            threads, isa, quantizer = None, "NumPy", None
        else:
            threads = settings.threads or host.usable_threads()
            backend = CpuBackend(
                config,
                checkpoint,
                num_blocks,
                pages=pages,
                threads=threads,
                quantization=settings.quantization,
                overflow=overflow,
            )
            isa, quantizer = backend.isa, backend.quantize_block
        return LoadedBackend(
            backend=backend,
            num_blocks=num_blocks,
            overflow_blocks=overflow_blocks,
            threads=threads,
            isa=isa,
            flops=THREAD_FLOPS * (threads or 1),
            resize_overflow=overflow.resize if overflow else None,
            caches_pages=isinstance(backend, CpuBackend),
            quantizer=quantizer,
            budget_obstacle=obstacle,
        )

    return build


def _refuse(given: Mapping[str, object], backend: str, advice: str) -> None:
    for name, value in given.items():
        if value:
            shown = f"{flag(name)} {value}" if name == "device" else flag(name)
            raise KvtideError(f"{backend} has no {shown}; leave it out or {advice}")
