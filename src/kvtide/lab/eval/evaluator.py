"""Measures candidates against the exact cache, with as few loads and prefills as they allow.

Quantized weights round their inputs to 8 bits. Any change to the cache, however slight, makes those roundings fall
differently, and that noise can be many times the change. So candidates are compared with the exact cache on
floats: the checkpoint's own, or a quantized one's widened. A second pass on the weights as they are served gives the
figures that are no comparison.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from kvtide.backends.base import HostPool
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.lab.eval import restoring
from kvtide.lab.eval.candidates import EXACT, Candidate, codecs_of
from kvtide.lab.eval.engines import Engines
from kvtide.lab.eval.logits import LogitFile
from kvtide.lab.eval.passages import Passage, Sample, cut_texts, longest_passage, make_passages
from kvtide.lab.eval.probe import Costs, predict, prefill
from kvtide.lab.eval.results import Report, Row
from kvtide.lab.eval.scores import Scores
from kvtide.lab.files import read_tokens
from kvtide.lab.generation import write_documents
from kvtide.lab.prompts import writing_prompts
from kvtide.models.checkpoints import hub
from kvtide.runtime import Runtime
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_count
from kvtide.text.tokenizer import Tokenizer

Key = TypeVar("Key", bound=Hashable)

_WRITING_SEED = 10**6  # apart from the seeds of the text that gates are trained on
# What may keep an engine from loading for some of its candidates.
_CAUSES: tuple[Callable[[Candidate], Hashable], ...] = (
    lambda candidate: candidate.codec and candidate.codec.name,
    lambda candidate: bool(candidate.read_budget),
    lambda candidate: candidate.codec,
)


class _Pass(NamedTuple):
    compares: bool  # with the exact cache
    is_as_served: bool


class Evaluator:
    """The exact cache is measured with the first candidates, and only once."""

    def __init__(
        self,
        settings: Settings,
        sample: Sample,
        texts: Sequence[Path],
        say: Callable[[str], None],
        concurrency: int | None = None,
    ) -> None:
        self._settings, self._sample, self._texts, self._say = settings, sample, texts, say
        folder = hub.locate(settings.model, settings.revision)
        tokenizer = Tokenizer(folder)
        self._engines = Engines(settings, folder, sample, longest_passage(tokenizer, sample), concurrency)
        self._exact_logits = LogitFile(sample.passages * sample.scored, self._engines.config.vocab_size)
        is_twice = settings.quantization or self._engines.compared_on == "widened"
        self._passes = [_Pass(True, False), _Pass(False, True)] if is_twice else [_Pass(True, True)]
        self._passages: list[Passage] = []
        if texts:
            needed, hint = sample.num_texts * sample.length, ", or lower --passages or --context"
            tokens = read_tokens(texts, tokenizer, at_least=needed, at_most=needed, hint=hint)
            self._passages = make_passages(tokenizer, cut_texts(tokenizer, tokens, sample), sample)
        self._machine = ""
        self.rows: dict[Candidate, Row] = {}
        self.refused: dict[Candidate, str] = {}
        self._scores: dict[Candidate, Scores] = {}
        self._compared: dict[Candidate, Scores] = {}
        self._costs: dict[Candidate, Costs] = {}

    def measure(self, candidates: Iterable[Candidate]) -> None:
        """Each ends up in `rows` or in `refused`."""
        new = [each for each in dict.fromkeys((EXACT, *candidates)) if each not in self.rows | self.refused]
        for _, group in _grouped(new, lambda candidate: (candidate.format, candidate.pool_tokens)):
            for run in self._passes:
                if group := self._unrefused(group):
                    self._measure_group(group, run)

    def report(self, order: Sequence[Candidate]) -> Report:
        return Report(
            model=self._settings.model,
            quantization=self._settings.quantization,
            compared_on=self._engines.compared_on,
            concurrency=self._engines.wave_size,
            machine=self._machine,
            text=", ".join(path.name for path in self._texts) or "the model's own writing",
            sample=self._sample,
            rows=[self.rows[each] for each in dict.fromkeys((EXACT, *order)) if each in self.rows],
            refused={each.name: self.refused[each] for each in order if each in self.refused},
        )

    def _measure_group(self, group: list[Candidate], run: _Pass) -> None:
        """They share one engine, which has all their codecs as its tiers."""
        try:
            runtime = self._engines.load(group, is_as_served=run.is_as_served)
        except KvtideError as error:
            for cause in _CAUSES:  # to find out whose fault it is
                if len(kinds := list(_grouped(group, cause))) > 1:
                    for _, some in kinds:
                        self._measure_group(some, run)
                    return
            self._refuse(group, error)
            return
        try:
            if not self._passages:
                self._write_passages(runtime)
            self._machine = self._machine or f"{runtime.plan.isa}, threads: {runtime.plan.threads or 'all'}"
            self._run_waves(runtime, group, run)
        finally:
            runtime.close()

    def _write_passages(self, runtime: Runtime) -> None:
        sample, seed = self._sample, _WRITING_SEED + self._sample.seed
        self._say(f"The model writes {format_count(sample.num_texts, 'passage')} of {sample.length:,} tokens")
        prompts = writing_prompts(runtime, sample.num_texts, seed, shuffle=True)
        texts = write_documents(runtime, prompts, sample.length, seed)
        self._passages = make_passages(runtime.tokenizer, texts, sample)

    def _run_waves(self, runtime: Runtime, group: list[Candidate], run: _Pass) -> None:
        for candidate in group:
            # The first prediction comes from the prompt's last token, which no read budget applies to.
            scores = Scores(self._exact_logits if run.compares else {}, first_compared=int(bool(candidate.read_budget)))
            self._scores[candidate], self._costs[candidate] = scores, Costs()
            if run.compares:
                self._compared[candidate] = scores
        passages = [each for each in self._passages if run.is_as_served or not each.facts]
        size = 1 if group[0].pool_tokens else self._engines.wave_size
        for start in range(0, len(passages), size):
            wave = passages[start : start + size]
            progress = f"passages {start + 1}-{start + len(wave)} of {len(passages)}"
            progress += "" if run.compares else f", {self._settings.quantization or 'quantized'} weights"
            for _, some in _grouped(self._unrefused(group), lambda candidate: candidate.prompt_options):
                self._run_wave(runtime, group, some, wave, progress)
        if run.is_as_served:
            for candidate in self._unrefused(group):  # the exact cache is first
                self.rows[candidate] = self._row(candidate, runtime)

    def _run_wave(
        self, runtime: Runtime, group: list[Candidate], some: list[Candidate], wave: list[Passage], progress: str
    ) -> None:
        """For some of the engine's group, which compute a prompt alike, and so share one prefill."""
        options = some[0].prompt_options
        restoring.clear(runtime)
        if pooled := [each for each in some if not each.codec]:
            self._say(f"{', '.join(each.name for each in pooled)}: {progress}")
            with self._refusing(pooled):
                taken = prefill(runtime.engine, wave, options)
                for candidate in pooled:
                    self._costs[candidate].prefill.add(*taken)
        for candidate in self._unrefused(pooled):
            with self._refusing([candidate]):
                self._score(runtime, candidate, wave)
        if coded := [each for each in some if each.codec]:
            with self._refusing(coded):
                restoring.store(runtime, wave, options)
        for level, codec in enumerate(codecs_of(group)):
            for candidate in (each for each in self._unrefused(coded) if each.codec == codec):
                self._say(f"{candidate.name}: {progress}")
                with self._refusing([candidate]):
                    restored = restoring.restore(runtime, wave, options, level, self._costs[candidate])
                    self._score(runtime, candidate, wave, restored)

    def _score(
        self, runtime: Runtime, candidate: Candidate, wave: Sequence[Passage], restored: Sequence[int] = ()
    ) -> None:
        keeps_logits = candidate == EXACT and self._scores[EXACT] is self._compared[EXACT]
        backend, costs, before_step = runtime.engine.backend, self._costs[candidate], None
        # An overflow that stayed in the page cache would take the very memory that its row does not count.
        if isinstance(backend, HostPool) and backend.overflow:
            if wave[0].facts:
                costs = Costs()  # which would gain nothing from the wait
            else:
                before_step = backend.overflow.drop_page_cache
        for prediction in predict(runtime.engine, wave, candidate.options, costs, restored, before_step):
            if keeps_logits and not prediction.passage.facts:
                self._exact_logits[prediction.passage, prediction.place] = prediction.logits
            self._scores[candidate].add(prediction)

    def _row(self, candidate: Candidate, runtime: Runtime) -> Row:
        costs, recompute = self._costs[candidate], self._costs[EXACT].prefill.per_second
        restore = costs.restore.per_second
        if candidate.codec:
            size, usual = costs.stored_bytes / costs.stored_tokens, costs.raw_bytes / costs.stored_tokens
        else:
            block_bytes = runtime.plan.pool_bytes // runtime.plan.num_blocks
            sketch_bytes = self._engines.config.sketch_bytes if candidate.read_budget else 0
            size = (costs.blocks / costs.whole_blocks * block_bytes + sketch_bytes) / BLOCK_TOKENS
            usual = self.rows[EXACT].bytes_per_token if candidate != EXACT else size
        return Row(
            name=candidate.name,
            quality=self._scores[candidate].quality(self._compared[candidate]),
            bytes_per_token=size,
            smaller=usual / size,
            fewer_rows=costs.whole_rows / costs.rows,
            rows_read=costs.rows_read / costs.decoded_rows if candidate.read_budget else None,
            prefill_tokens_per_s=costs.prefill.per_second,
            decode_tokens_per_s=costs.decode.per_second,
            restore_tokens_per_s=restore,
            restore_speedup=restore / recompute if restore and recompute else None,
        )

    def _unrefused(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        return [each for each in candidates if each not in self.refused]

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


def _grouped(candidates: Iterable[Candidate], key: Callable[[Candidate], Key]) -> Iterable[tuple[Key, list[Candidate]]]:
    groups: dict[Key, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(key(candidate), []).append(candidate)
    return groups.items()
