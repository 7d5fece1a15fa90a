"""A calibration from start to end: compute a text's cache, measure what matters in it, and fit."""

import gc
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, FIRST_ROWS, blocks_for
from kvtide.contract.step import Floats
from kvtide.kv.codecs.calibration import Calibration
from kvtide.kv.codecs.channels import Channels
from kvtide.lab.calibrate.corpus import DOCUMENT_TOKENS, choose_text, write_text
from kvtide.lab.calibrate.fitting import Measured, fit, split_pages
from kvtide.lab.calibrate.gradients import cache_gradients
from kvtide.lab.calibrate.prefill import blocks_needed, prefill
from kvtide.lab.calibrate.samples import Samples
from kvtide.models.array_ops import FEATURES
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.ops import require
from kvtide.models.rope import page_frequencies
from kvtide.models.weights import load_weights
from kvtide.runtime import load
from kvtide.runtime.codecs import model_digest, page_numbers
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_size
from kvtide.text.tokenizer import Tokenizer

_PASSAGE_TOKENS = 2048
_LEAST_TOKENS = 512
_POOL_BYTES = 512 * 2**20  # or half the weights, or what one passage needs
_PROBE_TOKENS = 128  # whose predictions tell what matters in the rows before them
_PROBE_STARTS = (3 / 16, 7 / 16)  # within each passage
# Values lose more than the information says: what a basis drops of a rare token is the very part that gets copied.
_VALUE_EMPHASIS = 2.5


class _Probe(NamedTuple):
    blocks: range  # among the samples
    following: list[int]


class Calibrator:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say = settings, say
        self._folder = hub.locate(settings.model, settings.revision)
        self._config, self._checkpoint = ModelConfig.read(self._folder), Checkpoint(self._folder)
        require(self._config, FEATURES, "calibrate")
        self.model = model_digest(self._config, self._checkpoint)
        self._length = min(_PASSAGE_TOKENS, (self._config.max_positions - 1) // BLOCK_TOKENS * BLOCK_TOKENS)

    def run(self, texts: Sequence[Path], num_tokens: int, scratch: Path) -> Calibration:
        """The text's cache lies in nameless files in the folder `scratch` meanwhile."""
        config, cache = self._config, self._config.cache
        runs = [split_pages(group.layout, config.hidden_size) for group in config.groups]
        # A basis can span no more directions than it has seen tokens.
        widths = (len(own[0]) * 2 * group.head_dim for group, own in zip(config.groups, runs, strict=True))
        if num_tokens < (least := max(_LEAST_TOKENS, *widths)):
            raise KvtideError(f"--tokens is {num_tokens:,}, but this model needs at least {least:,}")
        if config.max_positions <= 2 * BLOCK_TOKENS:
            raise KvtideError(f"the model's context of {config.max_positions} tokens is too short to calibrate in")
        text = choose_text(texts, Tokenizer(self._folder), least, num_tokens) if texts else None
        count = len(text) if text else num_tokens
        needed = blocks_for(count) * sum(group.layout.block_bytes for group in cache.groups)
        needed += -(-count // self._length) * len(_PROBE_STARTS) * sum(cache.state.sizes)
        if needed > shutil.disk_usage(scratch).free:
            raise KvtideError(
                f"the text's cache needs {format_size(needed)} in {scratch}, which has less free; "
                "lower --tokens, or give an --output on another disk"
            )
        with ExitStack() as stack:
            states, *files = (stack.enter_context(TemporaryFile(dir=scratch)) for _ in range(1 + len(cache.groups)))
            samples = [
                Samples(file, group.layout, page_frequencies(group))
                for file, group in zip(files, config.groups, strict=True)
            ]
            probes = self._compute(samples, states, text, num_tokens)
            gc.collect()  # the engine's weights, before they are read again
            pages = [page_numbers(config, group) for group in config.groups]
            measured = map(Measured, samples, self._weigh(samples, states, probes), pages, runs)
            return fit(self.model, list(measured), self._say)

    def _compute(
        self, samples: list[Samples], states: IO[bytes], text: list[int] | None, num_tokens: int
    ) -> list[_Probe]:
        """`states` gets the recurrent state at the start of each probe."""
        cache, length = self._config.cache, self._length
        pool_bytes = max(_POOL_BYTES, self._checkpoint.nbytes // 2)
        for_document = blocks_needed(cache, DOCUMENT_TOKENS)
        for_all = min(-(-num_tokens // DOCUMENT_TOKENS) * for_document, pool_bytes // cache.block_bytes)
        num_blocks = max(blocks_needed(cache, length), for_all) + 2 * blocks_needed(cache, 1)
        settings = Settings(
            **self._settings.model_dump(include={"model", "revision", "backend", "device", "dtype", "threads"}),
            kv_cache_memory_bytes=num_blocks * cache.block_bytes,
            max_num_seqs=max(1, num_blocks // for_document),
        )

        def keep(state: list[Floats]) -> None:
            for array in state:
                np.save(states, array)

        probes: list[_Probe] = []
        with closing(load(settings)) as runtime:
            if text is None:
                self._say(f"The model writes {num_tokens:,} tokens")
                text = write_text(runtime, num_tokens)
            opening = runtime.tokenizer.encode("")
            for start in range(0, len(text) - 2 * BLOCK_TOKENS + 1, length):
                self._say(f"Reading: {start:,} of {len(text):,} tokens")
                tokens = (opening + text[start : start + length])[:length]
                count = len(tokens) // BLOCK_TOKENS
                tokens = tokens[: count * BLOCK_TOKENS]
                stops = sorted({max(1, int(share * count)) * BLOCK_TOKENS for share in _PROBE_STARTS})
                blocks = prefill(runtime.engine.backend, tokens, runtime.settings.max_num_batched_tokens, stops, keep)
                added, *_ = map(Samples.add, samples, blocks)  # every group numbers them alike
                probes += (_Probe(added[: stop // BLOCK_TOKENS], tokens[stop:][:_PROBE_TOKENS]) for stop in stops)
        return probes

    def _weigh(self, samples: list[Samples], states: IO[bytes], probes: list[_Probe]) -> list[Floats]:
        """For each group, [pages, 2, head_dim, head_dim].

        Independent errors e in all rows cost a token about E[e @ this @ e] / 2 in KL.
        """
        config, rng = self._config, np.random.default_rng(0)
        weights = load_weights(self._checkpoint, config, lambda weight, _: weight)
        sums = [np.zeros((one.num_pages, 2, one.layout.head_dim, one.layout.head_dim), np.float32) for one in samples]
        states.seek(0)
        for number, (blocks, following) in enumerate(probes, 1):
            self._say(f"Weighing: probe {number} of {len(probes)}")
            cached, state = (
                [group.rows(blocks) for group in samples],
                [np.load(states) for _ in config.cache.state_arrays],
            )
            for group, total, found in zip(
                samples, sums, cache_gradients(weights, cached, state, following, rng), strict=True
            ):
                gradients = found.reshape(-1, *found.shape[2:]).swapaxes(2, 3)
                Channels(group.frequencies, range(len(blocks))).turn_back(gradients[:, 0], slice(None))
                total += gradients[..., FIRST_ROWS:] @ gradients[..., FIRST_ROWS:].swapaxes(2, 3)
        for layers, total in zip(config.groups, sums, strict=True):
            total[:, 1] *= 1 if layers.mixers[0].latent else _VALUE_EMPHASIS  # both halves of a latent are values
        return [total / np.float32(sum(len(probe.following) for probe in probes)) for total in sums]
