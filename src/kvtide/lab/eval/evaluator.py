"""Measures candidates against the exact cache, with as few loads and prefills as they allow.

Quantized weights round their inputs to 8 bits. Any change to the cache, however slight, makes those roundings fall
differently, and that noise can be many times the change. So candidates are compared with the exact cache on
floats: the checkpoint's own, or a quantized one's widened. A second pass on the weights as they are served gives the
figures that are no comparison.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, CacheLayout, PageFormat
from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import CodecSpec
from kvtide.kv.snapshots.layout import blocks_for_sequence
from kvtide.kv.table import CacheOptions
from kvtide.lab.eval import restoring
from kvtide.lab.eval.candidates import EXACT, Candidate, memory_tier
from kvtide.lab.eval.passages import Passage, Sample, cut_texts, make_passages
from kvtide.lab.eval.probe import Costs, predict
from kvtide.lab.eval.results import ComparedOn, Report, Row
from kvtide.lab.eval.scores import Scores
from kvtide.lab.files import read_tokens
from kvtide.lab.generation import write_documents
from kvtide.lab.prompts import writing_prompts
from kvtide.models.checkpoints import hub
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
from kvtide.text.tokenizer import Tokenizer

Key = TypeVar("Key", bound=Hashable)

_POOL_BYTES = 512 * 2**20  # passages run together in waves of at most this size, or else one by one
_MOST_IN_A_WAVE = 8
_SPARE_TOKENS = 512  # for each passage: its questions, and what compaction holds for a moment
_WRITING_SEED = 10**6  # apart from the seeds of the text that gates are trained on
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


class _Pass(NamedTuple):
    compares: bool  # with the exact cache
    is_as_served: bool


class Evaluator:
    """The exact cache is measured with the first candidates, and only once."""

    def __init__(self, settings: Settings, sample: Sample, texts: Sequence[Path], say: Callable[[str], None]) -> None:
        self._settings, self._sample, self._texts, self._say = settings, sample, texts, say
        folder = hub.locate(settings.model, settings.revision)
        config = ModelConfig.read(folder)
        self._context = longest_alike(config, max(settings.max_model_len or config.max_positions, sample.length))
        self._config = replace(config, served_positions=self._context)
        # A quantized pool's state takes as many bytes, in more blocks.
        passage_bytes = max(self._passage_bytes(self._config.cache.in_format(name)) for name in ("float16", "int4"))
        self._wave_size = max(
            1, min(_MOST_IN_A_WAVE, _POOL_BYTES // passage_bytes, sample.passages + sample.recall_passages)
        )
        self._wave_bytes = self._wave_size * passage_bytes
        self._compared_on = self._choose_weights(folder, self._check_size())
        is_twice = settings.quantization or self._compared_on == "widened"
        self._passes = [_Pass(True, False), _Pass(False, True)] if is_twice else [_Pass(True, True)]
        self._passages: list[Passage] = []
        if texts:
            tokenizer, needed = Tokenizer(folder), sample.num_texts * sample.length
            tokens = read_tokens(
                texts, tokenizer, at_least=needed, at_most=needed, hint=", or lower --passages or --context"
            )
            self._adopt(tokenizer, cut_texts(tokenizer, tokens, sample))
        self._exact_logits: dict[Passage, Floats] = {}
        self._machine = ""
        self.rows: dict[Candidate, Row] = {}
        self.refused: dict[Candidate, str] = {}
        self._scores: dict[Candidate, Scores] = {}
        self._compared: dict[Candidate, Scores] = {}
        self._costs: dict[Candidate, Costs] = {}

    def measure(self, candidates: Iterable[Candidate]) -> None:
        """Each ends up in `rows` or in `refused`."""
        new = [each for each in dict.fromkeys((EXACT, *candidates)) if each not in self.rows | self.refused]
        for page_format, group in _grouped(new, lambda candidate: candidate.format):
            for run in self._passes:
                if group := [each for each in group if each not in self.refused]:
                    self._measure_format(page_format, group, run)

    def report(self, order: Sequence[Candidate]) -> Report:
        return Report(
            model=self._settings.model,
            quantization=self._settings.quantization,
            compared_on=self._compared_on,
            machine=self._machine,
            text=", ".join(path.name for path in self._texts) or "the model's own writing",
            sample=self._sample,
            rows=[self.rows[each] for each in dict.fromkeys((EXACT, *order)) if each in self.rows],
            refused={each.name: self.refused[each] for each in order if each in self.refused},
        )

    def _passage_bytes(self, layout: CacheLayout) -> int:
        """In the pool, with room for the snapshot that it leaves and for the one that admission keeps free."""
        num_blocks = blocks_for_sequence(layout, self._sample.length + _SPARE_TOKENS, self._context)
        return (num_blocks + 2 * layout.state.num_blocks) * layout.block_bytes

    def _check_size(self) -> int:
        """Returns the memory that is left for the weights."""
        sample, config = self._sample, self._config
        if sample.length > config.max_positions:
            raise KvtideError(
                f"a passage has {sample.length:,} tokens but the model's context is {config.max_positions:,}; "
                "lower --context"
            )
        needed = self._wave_bytes + 4 * sample.passages * sample.scored * config.vocab_size
        if needed > (available := host.available_memory()):
            raise KvtideError(
                f"the exact cache and its logits take {format_size(needed)} but {format_size(available)} is "
                "available; lower --passages or --context"
            )
        return available - needed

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

    def _adopt(self, tokenizer: Tokenizer, texts: Sequence[list[int]]) -> None:
        self._passages = make_passages(tokenizer, texts, self._sample)
        longest = max(len(passage.prompt) + len(passage.targets) for passage in self._passages)
        if longest > self._context:
            raise KvtideError(
                f"with its questions a passage has {longest:,} tokens but the model's context is "
                f"{self._context:,}; lower --context, or give --recall-passages 0"
            )

    def _measure_format(self, page_format: PageFormat, group: list[Candidate], run: _Pass) -> None:
        """All codecs share one engine, as its tiers."""
        codecs = list(dict.fromkeys(each.codec for each in group if each.codec))
        try:
            runtime = self._load(page_format, codecs, run)
        except KvtideError as error:
            kinds = list(_grouped(group, lambda candidate: candidate.codec and candidate.codec.name))
            if len(kinds) == 1 and len(codecs) > 1:
                kinds = [(None, [candidate]) for candidate in group]
            if len(kinds) == 1:
                self._refuse(group, error)
                return
            for _, some in kinds:  # to find out whose fault it is
                self._measure_format(page_format, some, run)
            return
        try:
            if not self._passages:
                self._write_passages(runtime)
            self._machine = self._machine or f"{runtime.plan.isa}, threads: {runtime.plan.threads or 'all'}"
            self._run_waves(runtime, group, codecs, run)
        finally:
            runtime.close()

    def _load(self, page_format: PageFormat, codecs: Sequence[CodecSpec], run: _Pass) -> Runtime:
        stored = restoring.raw_bytes(self._config.cache, self._context, self._sample.length + _SPARE_TOKENS)
        tier_bytes = max(self._wave_bytes, self._wave_size * stored)
        chosen = {
            "max_model_len": self._context if self._context < self._config.max_positions else None,
            "quantization": self._settings.quantization if run.is_as_served else None,
            "kv_cache_dtype": "auto" if page_format == "float16" else page_format,
            "kv_cache_memory_bytes": self._wave_bytes,
            "kv_tier": [memory_tier(codec, tier_bytes) for codec in codecs],
            "kv_warming": False,
            "speculate": 0,  # it times the cache, not how well the model's text can be guessed
        }
        settings = Settings.model_validate(self._settings.model_dump(include=KEPT_SETTINGS) | chosen)
        return load(settings, widened=run.compares and self._compared_on == "widened")

    def _write_passages(self, runtime: Runtime) -> None:
        sample, seed = self._sample, _WRITING_SEED + self._sample.seed
        self._say(f"The model writes {sample.num_texts} passages of {sample.length:,} tokens")
        prompts = writing_prompts(runtime, sample.num_texts, seed, shuffle=True)
        self._adopt(runtime.tokenizer, write_documents(runtime, prompts, sample.length, seed))

    def _run_waves(self, runtime: Runtime, group: list[Candidate], codecs: list[CodecSpec], run: _Pass) -> None:
        engine = runtime.engine
        for candidate in group:
            self._scores[candidate] = Scores(self._exact_logits if run.compares else {})
            self._costs[candidate] = Costs()
            if run.compares:
                self._compared[candidate] = self._scores[candidate]
        passages = [each for each in self._passages if run.is_as_served or not each.facts]
        for start in range(0, len(passages), self._wave_size):
            wave = passages[start : start + self._wave_size]
            progress = f"passages {start + 1}-{start + len(wave)} of {len(passages)}"
            progress += "" if run.compares else f", {self._settings.quantization or 'quantized'} weights"
            for candidate in group:
                if not candidate.codec and candidate not in self.refused:
                    self._say(f"{candidate.name}: {progress}")
                    with self._refusing([candidate]):
                        engine.reset_cache("", tiers=False)
                        # Its own salt, or it would find in the tiers what a codec left there.
                        self._score(runtime, candidate, wave, salt="pool")
            coded = [each for each in group if each.codec and each not in self.refused]
            for options, some in _grouped(coded, _options):
                with self._refusing(some):
                    restoring.store(runtime, wave, options)
                for level, codec in enumerate(codecs):
                    for candidate in (each for each in some if each.codec == codec and each not in self.refused):
                        self._say(f"{candidate.name}: {progress}")
                        with self._refusing([candidate]):
                            restored = restoring.restore(runtime, wave, options, level, self._costs[candidate])
                            self._score(runtime, candidate, wave, restored=restored)
        if run.is_as_served:
            block_bytes = runtime.plan.pool_bytes // runtime.plan.num_blocks
            for candidate in (each for each in group if each not in self.refused):  # the exact cache is first
                self.rows[candidate] = self._row(candidate, block_bytes)

    def _score(
        self,
        runtime: Runtime,
        candidate: Candidate,
        wave: Sequence[Passage],
        salt: str = "",
        restored: Sequence[int] = (),
    ) -> None:
        keeps_logits = candidate == EXACT and self._scores[EXACT] is self._compared[EXACT]
        for prediction in predict(runtime.engine, wave, _options(candidate), salt, self._costs[candidate], restored):
            passage, index, logits = prediction
            if keeps_logits and not passage.facts:
                if not index:
                    self._exact_logits[passage] = np.empty((len(passage.targets), len(logits)), np.float32)
                self._exact_logits[passage][index] = logits
            self._scores[candidate].add(prediction)

    def _row(self, candidate: Candidate, block_bytes: int) -> Row:
        costs, recompute = self._costs[candidate], self._costs[EXACT].prefill.per_second
        restore = costs.restore.per_second
        if candidate.codec:
            size, usual = costs.stored_bytes / costs.stored_tokens, costs.raw_bytes / costs.stored_tokens
        else:
            size = costs.blocks / costs.whole_blocks * block_bytes / BLOCK_TOKENS
            usual = self.rows[EXACT].bytes_per_token if candidate != EXACT else size
        return Row(
            name=candidate.name,
            quality=self._scores[candidate].quality(self._compared[candidate]),
            bytes_per_token=size,
            smaller=usual / size,
            fewer_rows=costs.whole_rows / costs.rows,
            prefill_tokens_per_s=None if candidate.codec else costs.prefill.per_second,
            decode_tokens_per_s=costs.decode.per_second,
            restore_tokens_per_s=restore,
            restore_speedup=restore / recompute if restore and recompute else None,
        )

    @contextmanager
    def _refusing(self, candidates: Sequence[Candidate]) -> Iterator[None]:
        """One candidate's failure must not cost the others their minutes."""
        try:
            yield
        except KvtideError as error:
            self._refuse(candidates, error)

    def _refuse(self, candidates: Sequence[Candidate], error: KvtideError) -> None:
        if EXACT in candidates:
            raise error
        self.refused |= dict.fromkeys(candidates, str(error))
        self._say(f"{', '.join(each.name for each in candidates)}: {error}")


def longest_alike(config: ModelConfig, context: int) -> int:
    """The longest context that passes no more windows than this one, so that it groups the layers alike."""
    windows = (mixer.window or 0 for group in config.groups for mixer in group.mixers)
    return min([config.max_positions, *(window for window in windows if window >= context)])


def _options(candidate: Candidate) -> CacheOptions:
    return CacheOptions(store=False, retention=candidate.retention, budget=candidate.budget)


def _grouped(candidates: Iterable[Candidate], key: Callable[[Candidate], Key]) -> Iterable[tuple[Key, list[Candidate]]]:
    groups: dict[Key, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(key(candidate), []).append(candidate)
    return groups.items()
