"""From settings to a loaded model: plans the memory, then puts the engine's parts together."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from kvtide.backends.torch.devices import opening
from kvtide.backends.torch.devices.monitor import GpuMonitor
from kvtide.contract import state
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Pages
from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.kv.blocks import BlockManager
from kvtide.kv.cache import KVCache
from kvtide.kv.offload.offloader import Offloader
from kvtide.kv.offload.overflow import OverflowManager
from kvtide.kv.tiers import open_tier
from kvtide.kv.tiers.base import Tier
from kvtide.models.channel_stats import TEXT, load_stats
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.runtime.backend import BackendConfig, LoadedBackend, choose_backend, prepare_host_backend
from kvtide.runtime.codecs import basis_bytes, make_codecs, make_joint_codecs, read_calibrations
from kvtide.runtime.events import open_publisher, publish_events
from kvtide.runtime.formats import Format, FormatList
from kvtide.runtime.labels import make_labels
from kvtide.runtime.memory import MemoryPlan, require_one_sequence, swap_blocks
from kvtide.runtime.read_budget import check_read_budget, offer_read_budget
from kvtide.runtime.retention import context_length, offer_policies
from kvtide.runtime.roles import DECODE_COMPUTE_WEIGHT, check_role
from kvtide.runtime.sampling import SamplingDefaults, check_generation_config, read_override, read_sampling_defaults
from kvtide.settings import ServerSettings, Settings
from kvtide.support.errors import KvtideError
from kvtide.telemetry.timeline import Timeline
from kvtide.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kvtide.kv.events.publisher import Publisher


@dataclass(frozen=True, kw_only=True)
class Runtime:
    settings: Settings
    model_config: ModelConfig
    pages: Sequence[Pages]  # for each group
    tokenizer: Tokenizer
    engine: Engine
    plan: MemoryPlan
    formats: dict[int, FormatList]  # by the level of a tier that outlives the process
    gpu: GpuMonitor | None = None
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    events: "Publisher | None" = None

    @property
    def tiers(self) -> Offloader | None:
        return self.engine.cache.blocks.tiers

    def close(self) -> None:
        self.engine.close()
        if self.events:
            self.events.close()
        if self.gpu:
            self.gpu.close()


def _check_tiers(settings: Settings) -> None:
    if settings.kv_tier and not settings.enable_prefix_caching:
        raise KvtideError("--kv-tier needs prefix caching; leave out either it or --no-enable-prefix-caching")


# All that needs neither the model nor a device.
CHECKS = (_check_tiers, check_read_budget, read_override, check_generation_config)


def load(settings: Settings, *, memory_share: float = 1, widened: bool = False) -> Runtime:
    """Whatever can be refused is refused before the weights are read.

    `memory_share` scales the default pool, for an engine that has the machine in common with others. `widened` is as
    for a Checkpoint.
    """
    for check in CHECKS:
        check(settings)
    with ExitStack() as on_failure:
        tiers = [on_failure.enter_context(closing(open_tier(url))) for url in settings.kv_tier]
        timeline = on_failure.enter_context(closing(Timeline(settings.profile))) if settings.profile else None
        runtime = _load(settings, tiers, memory_share, widened)
        if timeline:
            runtime.engine.meter.record_to(timeline)
        on_failure.pop_all()
    return runtime


def load_server(settings: ServerSettings, *, memory_share: float = 1, rank: int = 0) -> Runtime:
    """As `load`, with its role and KV events. Other commands read a server's config too, and must not speak for it."""
    check_role(settings)
    with ExitStack() as on_failure:
        if events := open_publisher(settings, rank):
            on_failure.callback(events.close)
        runtime = on_failure.enter_context(closing(load(settings, memory_share=memory_share)))
        if events:
            publish_events(runtime.engine.cache, events)
        if runtime.tiers and settings.kv_role in ("decode", "both"):
            runtime.tiers.compute_per_block.factor = DECODE_COMPUTE_WEIGHT
        on_failure.pop_all()
    return replace(runtime, events=events)


def refuse_requantizing(settings: Settings, checkpoint: Checkpoint) -> None:
    """Rounding eight-bit weights once more, for w8a8, costs what rounding floats does. Fewer bits would only grow."""
    if settings.quantization and checkpoint.is_quantized and (settings.quantization, checkpoint.bits) != ("w8a8", 8):
        raise KvtideError(
            f"{settings.model} is quantized already, and --quantization {settings.quantization} would round its "
            "weights a second time; leave it out"
        )


def _load(settings: Settings, tiers: list[Tier], memory_share: float, widened: bool) -> Runtime:
    settings = choose_backend(settings, tiers)
    folder = hub.locate(settings.model, settings.revision)
    config = ModelConfig.read(folder, settings.hf_overrides)
    sampling = read_sampling_defaults(settings, folder)
    max_model_len = context_length(settings, config)
    config = replace(config, served_positions=max_model_len)
    checkpoint = Checkpoint(folder, widened=widened)
    settings = settings.for_quantized_model() if checkpoint.is_quantized else settings
    refuse_requantizing(settings, checkpoint)
    policies, gates = offer_policies(settings, config, checkpoint)
    reads = offer_read_budget(settings, config)
    layout = config.cache.in_format("float16" if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype)
    calibrations = read_calibrations(tiers, settings.model, config, checkpoint)
    build = _prepare_backend(
        BackendConfig(
            settings=settings,
            config=config,
            checkpoint=checkpoint,
            layout=layout,
            max_model_len=max_model_len,
            tiers=tiers,
            codec_bytes=basis_bytes(tiers, calibrations),
            memory_share=memory_share,
            has_gates=gates is not None,
        )
    )
    tokenizer = Tokenizer(_locate_tokenizer(settings) or folder, settings.chat_template)
    with ThreadPoolExecutor(1) as hasher:  # beside the loading, which brings the same bytes into the page cache
        needs_digest = layout.block.is_quantized or any(tier.is_durable for tier in tiers)
        digest = hasher.submit(checkpoint.digest if needs_digest else str)
        stats = []
        if layout.block.is_quantized:
            stats = load_stats(config, checkpoint, digest.result(), tokenizer.encode(TEXT))
        pages = [Pages(group.layout, own) for group, own in zip_longest(layout.groups, stats)]
        loaded = build(pages)
    backend, num_blocks = loaded.backend, loaded.num_blocks
    require_one_sequence(layout, num_blocks, max_model_len)  # a GPU's pool is sized only now
    reads = replace(reads, obstacle=reads.obstacle or backend.budget_obstacle or loaded.budget_obstacle)
    if gates:
        backend.load_gates(gates.weight, gates.bias)
    block_seconds = 2 * checkpoint.num_values * BLOCK_TOKENS / loaded.flops
    coded = tiers, config, pages, calibrations, loaded.quantizer
    codecs, joint = make_codecs(*coded), make_joint_codecs(*coded) or ()
    make_cache: Callable[..., BlockManager] = BlockManager
    if loaded.overflow_blocks:
        make_cache = partial(
            OverflowManager,
            overflow_blocks=loaded.overflow_blocks,
            resize=loaded.resize_overflow,
            caches_pages=loaded.caches_pages,
        )
    identity = _identify(config, digest.result(), backend.weight_format + ", widened" * widened, pages[0].name)
    cache = make_cache(
        num_blocks,
        prefix_caching=settings.enable_prefix_caching,
        model=identity,
        tiers=Offloader(
            tiers,
            layout,
            backend.blocks,
            block_seconds,
            codecs=codecs,
            joint_codecs=joint,
            labels=make_labels(settings, identity, tiers, codecs),
            spare_cores=loaded.spare_cores,
        )
        if tiers
        else None,
    )
    formats = {}
    for level, writer in enumerate(cache.tiers.writers if cache.tiers else ()):
        if (tier := writer.connector.tier).is_durable:
            asked = settings.kv_cache_dtype, settings.quantization or "none", tier.codec.name
            formats[level] = FormatList(
                tier, digest.result(), Format(cache.model, writer.connector.coding.identity, *asked)
            )
            writer.call(formats[level].record)
    engine_config = EngineConfig(
        vocab_size=config.vocab_size,
        max_model_len=max_model_len,
        eos_token_ids=frozenset({*config.eos_token_ids, *tokenizer.eos_token_ids}),
        # A setting reaches the engine by having the name of one of its fields.
        **settings.model_dump(include={each.name for each in fields(EngineConfig)} - {"max_model_len"}),
    )
    policies = replace(policies, block=layout.block, swap_blocks=swap_blocks(layout.block, num_blocks))
    kv_cache = KVCache(cache, backend, policies, reads=reads, warming=settings.kv_warming, context=max_model_len)
    engine = Engine(engine_config, backend, kv_cache)
    plan = MemoryPlan(
        weight_bytes=backend.weight_bytes,
        pool_bytes=num_blocks * layout.block_bytes,
        sketch_bytes=(num_blocks + loaded.overflow_blocks) * config.sketch_bytes,
        num_blocks=num_blocks,
        layout=layout,
        max_model_len=max_model_len,
        threads=loaded.threads,
        isa=loaded.isa,
    )
    return Runtime(
        settings=settings,
        model_config=config,
        pages=pages,
        tokenizer=tokenizer,
        engine=engine,
        plan=plan,
        formats=formats,
        gpu=loaded.gpu,
        sampling=sampling,
    )


def _locate_tokenizer(settings: Settings) -> Path | None:
    if settings.tokenizer is None or settings.tokenizer == settings.model:
        return None
    if os.path.exists(path := os.path.expanduser(settings.tokenizer)):  # noqa: PTH110, PTH111 - Path's may raise
        return Path(path)
    from huggingface_hub import snapshot_download

    wanted = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "*.jinja"]
    try:
        return Path(snapshot_download(settings.tokenizer, allow_patterns=wanted))
    except Exception as error:  # the hub's client lets through errors of transports that vary with its version
        cause = str(error).strip().partition("\n")[0]
        raise KvtideError(f"cannot get --tokenizer {settings.tokenizer} ({cause}); give a folder, or none") from error


def _prepare_backend(wanted: BackendConfig) -> Callable[[Sequence[Pages]], LoadedBackend]:
    if wanted.settings.backend != "torch":
        return prepare_host_backend(wanted)
    device = opening.open_device(wanted.settings.device or "cpu")
    from kvtide.runtime.torch_backend import TorchBuilder  # imports torch

    return TorchBuilder(wanted, device).build


def _identify(config: ModelConfig, weights_digest: str, weight_format: str, page_format: str) -> str:
    """All that decides what a block holds for given tokens. Backends and instruction sets differ only in rounding."""
    pool = f"{BLOCK_TOKENS} x {page_format}" + f", state {state.VERSION}" * bool(config.cache.state_arrays)
    return json.dumps([weights_digest, weight_format, pool, config.identity()], sort_keys=True)
