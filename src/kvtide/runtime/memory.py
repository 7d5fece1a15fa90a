"""How the host's memory is shared between the weights, the pool and the memory tiers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout, CacheLayout, blocks_for
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.kv.tiers.base import Tier
from kvtide.kv.tiers.memory import MemoryTier
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.operands import Role
from kvtide.models.weights import load_weights
from kvtide.settings import Settings
from kvtide.support import host
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_size

WORKING_BYTES = 250 * 2**20  # beside weights and pool: the interpreter, the tokenizer, a step's activations
# Freed blocks stay cached, so a busy server touches its whole pool in the end: leave most memory to others.
_POOL_SHARE = 0.25
_POOL_SHARE_FOR_ONE_CONTEXT = 0.75
_QUANTIZED_BYTES = {"w8a8": 1.05, "int8": 1.1, "int4": 0.7}  # for each weight, scales included


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    weight_bytes: int
    pool_bytes: int
    sketch_bytes: int  # the most that a read budget adds, for the pool and the overflow
    num_blocks: int
    layout: CacheLayout
    max_model_len: int
    threads: int | None  # None where NumPy chooses
    isa: str

    @property
    def pool_tokens(self) -> int:
        """Of one group, if it had the pool to itself."""
        return self.num_blocks * BLOCK_TOKENS


def memory_beside(tiers: list[Tier]) -> int:
    available = host.available_memory()
    in_memory = [tier for tier in tiers if not (tier.is_durable or (isinstance(tier, MemoryTier) and tier.is_on_gpu))]
    wanted = sum(tier.capacity or 0 for tier in in_memory)
    if wanted and wanted >= available:
        raise KvtideError(
            f"memory tiers may take {format_size(wanted)} but {format_size(available)} is available; lower their size="
        )
    return available - wanted


def expected_weight_bytes(settings: Settings, checkpoint: Checkpoint) -> int:
    if settings.quantization:
        return int(checkpoint.num_values * _QUANTIZED_BYTES[settings.quantization])
    if settings.backend == "reference":
        return 4 * checkpoint.num_values  # it widens to float32
    if checkpoint.is_quantized:
        from kvtide.backends.cpu.packing import packed_bytes  # a GPU serves without the native module

        return packed_weight_bytes(checkpoint, ModelConfig.read(checkpoint.path), packed_bytes)
    return checkpoint.nbytes


def packed_weight_bytes(checkpoint: Checkpoint, config: ModelConfig, size: Callable[[Weight, Role], int]) -> int:
    """`size` of each matrix that a backend would be given, and the gains and biases beside them."""
    sizes: list[int] = []

    def vector_bytes(part: object) -> int:
        if isinstance(part, np.ndarray):
            return part.nbytes
        return sum(map(vector_bytes, part)) if isinstance(part, tuple) else 0

    weights = load_weights(checkpoint, config, lambda weight, role: sizes.append(size(weight, role)))
    return sum(sizes) + vector_bytes(weights)


def swap_blocks(layout: BlockLayout, num_blocks: int) -> int:
    """How many blocks preempted sequences may keep in host memory: a pool's worth, if a full pool leaves that much."""
    spare = (host.available_memory() - WORKING_BYTES) // layout.block_bytes
    return max(0, min(num_blocks, max(spare - num_blocks, spare // 16)))


def size_overflow(settings: Settings, layout: CacheLayout, num_blocks: int, max_model_len: int) -> int:
    """The most blocks in the overflow; 0 without one."""
    asked, context = settings.kv_overflow_bytes, blocks_for(max_model_len)
    if settings.kv_overflow is None:
        if asked is not None:
            raise KvtideError("--kv-overflow-bytes needs --kv-overflow; give a folder, or leave it out")
        return 0
    wanted = context
    if asked is not None:
        wanted = min(blocks_in("--kv-overflow-bytes", asked, layout.block_bytes), settings.max_num_seqs * context)
    # A row's address is 32 bits.
    addressable = (2**31 - 1) // (BLOCK_TOKENS * layout.block.num_layers * layout.block.num_kv_heads)
    return max(1, min(wanted, addressable - num_blocks))


def size_pool(
    settings: Settings, *, block_bytes: int, context_blocks: int, weight_bytes: int, available: int, share: float = 1
) -> int:
    """The number of blocks in the pool."""
    spare = available - weight_bytes - WORKING_BYTES
    if spare < block_bytes:
        raise KvtideError(
            f"the model needs {format_size(weight_bytes + WORKING_BYTES + block_bytes)} of memory but "
            f"{format_size(available)} is available; free some, or use a smaller model, a file with fewer bits, "
            "or --quantization for a model in floats"
        )
    asked = settings.kv_cache_memory_bytes
    if asked is None:
        one_context = min(context_blocks, int(share * spare * _POOL_SHARE_FOR_ONE_CONTEXT) // block_bytes)
        usual = min(settings.max_num_seqs * context_blocks, int(share * spare * _POOL_SHARE) // block_bytes)
        return max(1, one_context, usual)
    if asked > spare:
        raise KvtideError(
            f"--kv-cache-memory-bytes is {format_size(asked)} but only {format_size(spare)} of memory is available "
            "beside the model; lower it or leave it out"
        )
    return blocks_in("--kv-cache-memory-bytes", asked, block_bytes)


def find_sketch_obstacle(settings: Settings, sketch_bytes: int, spare: int) -> str | None:
    """`spare` is what the weights and the pool leave of the memory."""
    if sketch_bytes <= spare - WORKING_BYTES:
        return None
    lower = "--kv-cache-memory-bytes" + " or --kv-overflow-bytes" * bool(settings.kv_overflow)
    return (
        f"its sketches may take {format_size(sketch_bytes)}, but the model and the pool leave "
        f"{format_size(max(0, spare - WORKING_BYTES))} of memory; start with a lower {lower}"
    )


def require_one_sequence(layout: CacheLayout, num_blocks: int, max_model_len: int) -> None:
    """Even the shortest has its whole state, and a block in each group."""
    snapshots = SnapshotLayout.of(layout, max_model_len, num_blocks)
    if snapshots and (needed := snapshots.most_blocks(1) + snapshots.has_table) > num_blocks:
        size, mebibytes = layout.block_bytes, -(-needed * layout.block_bytes // 2**20)
        what = "state, with one snapshot of it," if snapshots.state_parts else "first block in each group"
        raise KvtideError(
            f"the KV pool has {format_size(num_blocks * size)} but one sequence's {what} needs "
            f"{format_size(needed * size)}; set --kv-cache-memory-bytes to {mebibytes}MiB or more, and add "
            f"{format_size(blocks_for(1024) * size * len(layout.groups))} for every 1,024 tokens"
        )


def blocks_in(flag: str, size: int, block_bytes: int) -> int:
    if size < block_bytes:
        raise KvtideError(
            f"{flag} is {format_size(size)} but one block of {BLOCK_TOKENS} tokens takes {format_size(block_bytes)}; "
            "raise it"
        )
    return size // block_bytes
