"""Builds the torch backend: its weights, then its pool from what is left, and the tiers whose blocks it keeps."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.torch import portable
from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.blocks.buffer import BlockBuffer, slot_bytes
from kvtide.backends.torch.devices import probe
from kvtide.backends.torch.devices.base import Device
from kvtide.backends.torch.devices.monitor import GpuMonitor
from kvtide.backends.torch.graphs import MAX_TOKENS
from kvtide.backends.torch.model import Model, choose_dtype, read_weights
from kvtide.backends.torch.sizing import RESERVED_BYTES, GpuMemoryBudget
from kvtide.backends.torch.startup.warmup import Workload
from kvtide.backends.torch.weights.loading import Packer
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Pages
from kvtide.kv.offload.transfers.connector import IN_FLIGHT_BLOCKS
from kvtide.kv.tiers.memory import MemoryTier
from kvtide.runtime.backend import THREAD_FLOPS, BackendConfig, LoadedBackend
from kvtide.runtime.memory import WORKING_BYTES, blocks_in, memory_beside, packed_weight_bytes, size_overflow
from kvtide.support import host
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_size

if TYPE_CHECKING:
    from kvtide.backends.torch.devices.cuda import CudaDevice

DEFAULT_UTILIZATION = 0.9
_GPU_FLOPS = 100e12  # a guess, as THREAD_FLOPS is
_CODEC_BITS = {"raw": None, "int8": 8, "int4": 4}


class _TierBuffer(NamedTuple):
    """For a memory tier whose blocks the backend holds."""

    num_slots: int
    slot_bytes: int
    is_on_device: bool
    bits: int | None


class TorchBuilder:
    def __init__(self, wanted: BackendConfig, device: Device) -> None:
        settings, layout = wanted.settings, wanted.layout
        self._wanted, self._device = wanted, device
        self._dtype = choose_dtype(settings.dtype, wanted.checkpoint, device)
        self._threads = None if device.is_gpu else settings.threads or host.usable_threads()
        self._options = Options(
            graph_tokens=min(settings.max_num_batched_tokens, MAX_TOKENS) * device.is_gpu,
            overflow_blocks=size_overflow(settings, layout, 0, wanted.max_model_len),
            has_sketches=bool(settings.kv_read_budget),
        )
        self._buffers = {
            level: self._size_buffer(tier)
            for level, tier in enumerate(wanted.tiers)
            if device.is_gpu and isinstance(tier, MemoryTier) and (tier.is_on_gpu or tier.codec.name == "raw")
        }
        packer = Packer(device.place, self._dtype, settings.quantization)
        weight_bytes = packed_weight_bytes(wanted.checkpoint, wanted.config, packer.nbytes)
        self._file = self._open_overflow()
        asked = settings.kv_cache_memory_bytes
        if not device.is_gpu:
            in_memory = wanted.block_cost - layout.block_bytes * bool(self._file)
            self._num_blocks = wanted.size_host_pool(weight_bytes + self._options.overflow_blocks * in_memory)
            return
        if asked is not None:
            blocks_in("--kv-cache-memory-bytes", asked, wanted.block_cost)
        self._budget = GpuMemoryBudget(
            cast("CudaDevice", device), settings.gpu_memory_utilization or DEFAULT_UTILIZATION
        )
        pool = {"--kv-cache-memory-bytes": asked} if asked else {"one block": wanted.block_cost}
        self._budget.require({"the weights": weight_bytes, "a step": RESERVED_BYTES, **self._beside_the_pool(), **pool})

    def build(self, pages: Sequence[Pages]) -> LoadedBackend:
        device, settings = self._device, self._wanted.settings
        if self._threads:
            device.use_threads(self._threads)
            backend = TorchBackend(self._load(pages), self._num_blocks, self._options, self._file)
        else:
            with self._budget.explaining_failures():
                model = self._load(pages)
                if device.kernels is not portable:
                    self._prepare_kernels(model)
                num_blocks = self._budget.size_pool(
                    model,
                    settings.max_num_batched_tokens,
                    self._beside_the_pool(),
                    settings.kv_cache_memory_bytes,
                    self._wanted.block_cost,
                )
                backend = TorchBackend(model, min(num_blocks, self._addressable_blocks()), self._options, self._file)
                for level, (num_slots, _, is_on_device, bits) in self._buffers.items():
                    buffer = BlockBuffer(device, model.layout, num_slots, is_on_device=is_on_device, bits=bits)
                    backend.blocks.savers[level] = partial(backend.blocks.save_block, buffer)
        return LoadedBackend(
            backend=backend,
            num_blocks=backend.blocks.num_blocks,
            overflow_blocks=self._options.overflow_blocks,
            threads=self._threads,
            isa=f"{device.name}, {str(self._dtype).removeprefix('torch.')}",
            flops=THREAD_FLOPS * self._threads if self._threads else _GPU_FLOPS,
            spare_cores=host.usable_threads() * device.is_gpu,
            resize_overflow=self._file.resize if self._file else None,
            gpu=GpuMonitor.start(str(device.place), cast("CudaDevice", device).uuid) if device.is_gpu else None,
        )

    def _load(self, pages: Sequence[Pages]) -> Model:
        wanted, device = self._wanted, self._device
        weights = read_weights(wanted.checkpoint, wanted.config, device, self._dtype, wanted.settings.quantization)
        return Model(wanted.config, weights, device, pages)

    def _prepare_kernels(self, model: Model) -> None:
        """Before the pool takes the memory that is left."""
        # These import Triton, which a CPU does without.
        from kvtide.backends.torch.startup.selfcheck import prepare_kernels
        from kvtide.backends.torch.startup.verdicts import Verdicts
        from kvtide.backends.torch.tuning import tune

        settings = self._wanted.settings
        tune(model, settings.max_num_batched_tokens)
        workload = Workload(
            options=self._options,
            max_tokens=settings.max_num_batched_tokens,
            max_sequences=settings.max_num_seqs,
            has_gates=self._wanted.has_gates,
            buffers=[(each.is_on_device, each.bits) for each in self._buffers.values()],
        )
        prepare_kernels(model, workload, Verdicts(self._device.name, probe.driver_version()))

    def _addressable_blocks(self) -> int:
        """A row's address is 32 bits."""
        layout, options = self._wanted.layout.block, self._options
        limit = (2**31 - 1) // (BLOCK_TOKENS * layout.num_layers * layout.num_kv_heads)
        return max(1, limit - options.overflow_blocks)

    def _beside_the_pool(self) -> dict[str, int]:
        layout, options = self._wanted.layout.block, self._options
        return {
            "tiers": sum(each.num_slots * each.slot_bytes for each in self._buffers.values() if each.is_on_device),
            "two layers of the overflow": 2 * options.overflow_blocks * layout.block_bytes // layout.num_layers,
            "the overflow's sketches": options.has_sketches
            * options.overflow_blocks
            * self._wanted.config.sketch_bytes,
        }

    def _open_overflow(self) -> OverflowFile | None:
        wanted, num_blocks = self._wanted, self._options.overflow_blocks
        if wanted.settings.kv_overflow and wanted.settings.kv_overflow != "memory":
            return OverflowFile(wanted.settings.kv_overflow, num_blocks, wanted.layout.block_bytes)
        available = max(0, memory_beside(wanted.tiers) - WORKING_BYTES)
        if (size := num_blocks * wanted.layout.block_bytes) > available:
            raise KvtideError(
                f"the overflow takes {format_size(size)} of host memory but {format_size(available)} is "
                "available; give --kv-overflow a folder, or lower --kv-overflow-bytes or --max-model-len"
            )
        return None

    def _size_buffer(self, tier: MemoryTier) -> _TierBuffer:
        name, layout = tier.codec.name, self._wanted.layout
        if name != "raw" and layout.block.is_quantized:
            raise KvtideError(
                f"tier {tier.name}: codec={name} on the GPU needs a 16-bit pool; leave out it or --kv-cache-dtype"
            )
        size, capacity = slot_bytes(layout, _CODEC_BITS[name]), tier.capacity or 0
        if capacity < size:
            raise KvtideError(f"tier {tier.name}: its size is less than one block of {size:,} bytes; raise size=")
        slots_of_a_block = -(-max(layout.state.sizes, default=1) // size)  # state is not squeezed
        num_slots = capacity // size + min(IN_FLIGHT_BLOCKS * slots_of_a_block, 3 * (capacity // size))
        return _TierBuffer(num_slots, size, tier.is_on_gpu, _CODEC_BITS[name])
