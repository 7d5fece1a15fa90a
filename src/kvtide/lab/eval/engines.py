"""Sizes and loads the engines that an evaluation runs its passages on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvtide.contract.layout import CacheLayout, blocks_for
from kvtide.kv.snapshots.layout import blocks_for_sequence
from kvtide.lab.eval import restoring
from kvtide.lab.eval.candidates import Candidate, codecs_of, memory_tier
from kvtide.lab.eval.passages import Sample
from kvtide.lab.eval.results import ComparedOn
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.runtime import Runtime, load
from kvtide.runtime.backend import choose_backend
from kvtide.runtime.loading import refuse_requantizing
from kvtide.runtime.memory import WORKING_BYTES
from kvtide.settings import Settings
from kvtide.support import host
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_size

_POOL_BYTES = 512 * 2**20  # unless the user says how many, passages run together in waves of at most this size
_MOST_IN_A_WAVE = 8
_OVERFLOW_FOLDER = "/var/tmp"  # on a disk even where /tmp is memory
_SPARE_TOKENS = 512  # for each passage: what compaction holds for a moment, and the last candidate's rows
# The settings that describe the model and the machine. The others are the evaluation's to choose.
KEPT_SETTINGS = {
    "model",
    "revision",
    "backend",
    "device",
    "threads",
    "quantization",
    "max_num_batched_tokens",
    "dtype",
    "kv_gates",
}


class Engines:
    def __init__(self, settings: Settings, folder: Path, sample: Sample, longest: int, concurrency: int | None) -> None:
        """`longest` is the length of the longest passage, questions included."""
        config = ModelConfig.read(folder)
        self._settings, self._room = settings, longest + _SPARE_TOKENS
        self._context = longest_alike(config, max(settings.max_model_len or config.max_positions, sample.length))
        self.config = replace(config, served_positions=self._context)
        if sample.length > config.max_positions:
            raise KvtideError(
                f"a passage has {sample.length:,} tokens but the model's context is {config.max_positions:,}; "
                "lower --context"
            )
        if longest > self._context:
            raise KvtideError(
                f"with its questions a passage has {longest:,} tokens but the model's context is "
                f"{self._context:,}; lower --context or --facts, or give --recall-passages 0"
            )
        # A quantized pool's state takes as many bytes, in more blocks.
        layouts = self.config.cache.in_format("float16"), self.config.cache.in_format("int4")
        passage_bytes = max(self._passage_blocks(layout) * layout.block_bytes for layout in layouts)
        wanted = concurrency or min(_MOST_IN_A_WAVE, _POOL_BYTES // passage_bytes)
        self.wave_size = max(1, min(wanted, sample.passages + sample.recall_passages))
        self._wave_bytes = self.wave_size * passage_bytes
        if self._wave_bytes > (available := host.available_memory()):
            raise KvtideError(
                f"the exact cache takes {format_size(self._wave_bytes)} but {format_size(available)} is available; "
                "lower --context or --concurrency"
            )
        self.compared_on = self._choose_weights(folder, available - self._wave_bytes)

    def load(self, group: Sequence[Candidate], *, is_as_served: bool) -> Runtime:
        """For candidates with one format and one pool. Their codecs are its tiers, in order."""
        settings, page_format, pool_tokens = self._settings, group[0].format, group[0].pool_tokens
        layout, has_budgets = self.config.cache.in_format(page_format), any(each.read_budget for each in group)
        num_blocks, overflow = self._wave_bytes // layout.block_bytes, {}
        if pool_tokens:
            whole = self._passage_blocks(layout)
            num_blocks = blocks_for(pool_tokens) + max(0, whole - blocks_for(self._room))  # and windows and state
            folder = settings.kv_overflow or _OVERFLOW_FOLDER
            overflow = {"kv_overflow": folder, "kv_overflow_bytes": whole * layout.block_bytes}
        stored = restoring.raw_bytes(self.config.cache, self._context, self._room)
        tier_bytes = max(self._wave_bytes, self.wave_size * stored)
        chosen = {
            "max_model_len": self._context if self._context < self.config.max_positions else None,
            "quantization": settings.quantization if is_as_served else None,
            "kv_cache_dtype": "auto" if page_format == "float16" else page_format,
            "kv_cache_memory_bytes": num_blocks * (layout.block_bytes + has_budgets * self.config.sketch_bytes),
            "kv_read_budget": self._context if has_budgets else None,  # for the room: each request names its own
            "kv_tier": [memory_tier(codec, tier_bytes) for codec in codecs_of(group)],
            "kv_warming": False,
            "speculate": 0,  # it times the cache, not how well the model's text can be guessed
        }
        settings = Settings.model_validate(settings.model_dump(include=KEPT_SETTINGS) | chosen | overflow)
        return load(settings, widened=not is_as_served and self.compared_on == "widened")

    def _passage_blocks(self, layout: CacheLayout) -> int:
        """In the pool, with room for the snapshot that it leaves and for the one that admission keeps free."""
        return blocks_for_sequence(layout, self._room, self._context) + 2 * layout.state.num_blocks

    def _choose_weights(self, path: Path, room: int) -> ComparedOn:
        settings, checkpoint = self._settings, Checkpoint(path)
        refuse_requantizing(settings, checkpoint)
        if settings.quantization or checkpoint.is_quantized:
            settings = choose_backend(settings, [])  # which may refuse --quantization, and should before the first pass
        if checkpoint.is_quantized and settings.backend in ("auto", "cpu"):  # the others do not round inputs
            # Whoever runs such a file often has no room for more, and an upper bound still serves.
            return "widened" if Checkpoint(path, widened=True).nbytes + WORKING_BYTES < room else "packed"
        if settings.quantization and (weight_bytes := checkpoint.nbytes) > room:
            raise KvtideError(
                f"KL is measured on the unquantized weights, which take {format_size(weight_bytes)}, but "
                f"{format_size(room)} is left for them; free some memory, or measure on a larger machine"
            )
        return "checkpoint"


def longest_alike(config: ModelConfig, context: int) -> int:
    """The longest context that passes no more windows than this one, so that it groups the layers alike."""
    windows = (mixer.window or 0 for group in config.groups for mixer in group.mixers)
    return min([config.max_positions, *(window for window in windows if window >= context)])
