"""A calibration from start to end: compute a text's cache, measure what matters in it, and fit."""

import gc
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, FIRST_ROWS, blocks_for
from kvtide.contract.step import Floats
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.kv.codecs.base import Block
from kvtide.kv.codecs.calibration import Calibration
from kvtide.kv.codecs.channels import Channels
from kvtide.lab.calibrate.corpus import DOCUMENT_TOKENS, choose_text, write_text
from kvtide.lab.calibrate.fitting import fit, group_pages
from kvtide.lab.calibrate.gradients import cache_gradients
from kvtide.lab.calibrate.samples import Samples
from kvtide.lab.generation import run_requests
from kvtide.models.array_ops import FEATURES
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import require
from kvtide.models.rope import page_frequencies
from kvtide.models.weights import load_weights
from kvtide.runtime import load
from kvtide.runtime.codecs import model_digest
from kvtide.sampling_params import SamplingParams
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_size
from kvtide.text.tokenizer import Tokenizer

_PASSAGE_TOKENS = 2048
_LEAST_TOKENS = 512
_POOL_BYTES = 512 * 2**20  # or half the weights, or what one passage needs
_PROBE_TOKENS = 128  # whose predictions tell what matters in the rows before them
_PROBE_STARTS = (3 / 16, 7 / 16)  # within each passage

Passages = list[tuple[list[int], range]]  # their tokens, and their blocks among the samples


class Calibrator:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings, self._say = settings, say
        self._folder = hub.locate(settings.model, settings.revision)
        self._config, self._checkpoint = ModelConfig.read(self._folder), Checkpoint(self._folder)
        require(self._config, FEATURES, "calibrate")
        self.model = model_digest(self._config, self._checkpoint)

    def run(self, texts: Sequence[Path], num_tokens: int, scratch: Path) -> Calibration:
        """The text's cache lies in a nameless file in the folder `scratch` meanwhile."""
        config, groups = self._config, group_pages(self._config)
        # A basis can span no more directions than it has seen tokens.
        least = max(_LEAST_TOKENS, len(groups[0]) * 2 * config.head_dim)
        if num_tokens < least:
            raise KvtideError(f"--tokens is {num_tokens:,}, but this model needs at least {least:,}")
        if config.max_positions <= 2 * BLOCK_TOKENS:
            raise KvtideError(f"the model's context of {config.max_positions} tokens is too short to calibrate in")
        text = choose_text(texts, Tokenizer(self._folder), least, num_tokens) if texts else None
        needed = blocks_for(len(text) if text else num_tokens) * config.layout.block_bytes
        if needed > shutil.disk_usage(scratch).free:
            raise KvtideError(
                f"the text's cache needs {format_size(needed)} in {scratch}, which has less free; "
                "lower --tokens, or give an --output on another disk"
            )
        with tempfile.TemporaryFile(dir=scratch) as file:
            samples = Samples(file, config.layout, page_frequencies(config))
            passages = self._compute(samples, text, num_tokens)
            gc.collect()  # the engine's weights, before they are read again
            return fit(self.model, samples, self._weigh(samples, passages), groups, self._say)

    def _compute(self, samples: Samples, text: list[int] | None, num_tokens: int) -> Passages:
        block_bytes = self._config.layout.block_bytes
        length = min(_PASSAGE_TOKENS, (self._config.max_positions - 1) // BLOCK_TOKENS * BLOCK_TOKENS)
        pool_bytes = max(_POOL_BYTES, self._checkpoint.nbytes // 2)
        num_blocks = max(blocks_for(length), min(blocks_for(num_tokens), pool_bytes // block_bytes)) + 2
        settings = Settings(
            **self._settings.model_dump(include={"model", "revision", "backend", "device", "dtype", "threads"}),
            kv_cache_memory_bytes=num_blocks * block_bytes,
            max_num_seqs=max(1, num_blocks * BLOCK_TOKENS // DOCUMENT_TOKENS),
        )
        with closing(load(settings)) as runtime:
            if text is None:
                self._say(f"The model writes {num_tokens:,} tokens")
                text = write_text(runtime, num_tokens)
            opening, passages = runtime.tokenizer.encode(""), []
            for start in range(0, len(text) - 2 * BLOCK_TOKENS + 1, length):
                self._say(f"Reading: {start:,} of {len(text):,} tokens")
                tokens = (opening + text[start : start + length])[:length]
                tokens = tokens[: len(tokens) - len(tokens) % BLOCK_TOKENS]
                passages.append((tokens, samples.add(_blocks_of(runtime.engine, tokens))))
        return passages

    def _weigh(self, samples: Samples, passages: Passages) -> Floats:
        """[pages, 2, head_dim]: noise of variance v in a channel of all rows costs a token v * this / 2 in KL."""
        config, rng = self._config, np.random.default_rng(0)
        weights = load_weights(self._checkpoint, config, lambda weight, _: weight)
        information, num_scored = np.zeros((samples.num_pages, 2, config.head_dim), np.float32), 0
        for number, (tokens, blocks) in enumerate(passages, 1):
            self._say(f"Weighing: passage {number} of {len(passages)}")
            for count in sorted({max(1, int(share * len(blocks))) for share in _PROBE_STARTS}):
                following = tokens[count * BLOCK_TOKENS :][:_PROBE_TOKENS]
                gradients = cache_gradients(weights, samples.rows(blocks[:count]), following, rng)
                gradients = gradients.reshape(-1, *gradients.shape[2:]).swapaxes(2, 3)
                Channels(samples.frequencies, range(count)).turn_back(gradients[:, 0], slice(None))
                information += np.square(gradients[..., FIRST_ROWS:]).sum(axis=-1)
                num_scored += len(following)
        information /= num_scored
        return information


def _blocks_of(engine: Engine, tokens: list[int]) -> list[Block]:
    """Valid until the engine's next step."""
    list(run_requests(engine, [Request(tokens, SamplingParams(max_tokens=1, temperature=0))]))
    match = engine.cache.blocks.match(engine.cache.blocks.open(tokens, "", ""), len(tokens))
    return [engine.backend.blocks.read_block(block) for block in match.blocks]
