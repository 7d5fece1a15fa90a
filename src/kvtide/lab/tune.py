"""kvtide tune: the truest KV settings that fit a memory budget."""

import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from kvtide.contract.layout import BLOCK_TOKENS, PageFormat, blocks_for
from kvtide.contract.sketches import LEAST_ROWS
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.lab.eval.candidates import EXACT, FORMATS, POLICIES, Candidate
from kvtide.lab.eval.engines import KEPT_SETTINGS, longest_alike
from kvtide.lab.eval.evaluator import Evaluator
from kvtide.lab.eval.passages import Sample
from kvtide.lab.eval.results import Row
from kvtide.lab.eval.table import describe, format_kl
from kvtide.lab.files import check_output
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.runtime.loading import refuse_requantizing
from kvtide.runtime.memory import WORKING_BYTES, expected_weight_bytes
from kvtide.settings import CONFIG_VERSION, Settings, flag
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_count, format_size

_HEADER = "# Written by kvtide tune."
_MEASURED_TOKENS = 4096  # of context in all, unless two passages are longer
_LEAST_CONTEXT_FOR_FACTS = 384
_READ_SHARES = (16, 8, 4, 2)  # of the context, as read budgets beside the overflow: the fastest first


@dataclass(frozen=True, kw_only=True)
class Goal:
    memory: int  # for the whole server
    context: int
    concurrency: int
    max_kl: float


class Tuner:
    """Settings that keep every row come first: a mean KL says little about the one fact that a dropped row held."""

    def __init__(self, settings: Settings, goal: Goal) -> None:
        self._settings, self._goal = settings.model_copy(update={"max_model_len": goal.context}), goal
        folder = hub.locate(settings.model, settings.revision)
        self._config = replace(ModelConfig.read(folder), served_positions=goal.context)
        if goal.context > self._config.max_positions:
            raise KvtideError(
                f"--context is {goal.context:,} but the model's is {self._config.max_positions:,} tokens; lower it"
            )
        checkpoint = Checkpoint(folder)
        refuse_requantizing(settings, checkpoint)
        self._weight_bytes = expected_weight_bytes(settings, checkpoint)
        self._smaller_weights = "try a smaller file of the model" if checkpoint.is_quantized else "try --quantization"
        self._room = goal.memory - self._weight_bytes - WORKING_BYTES
        self._read_budget = settings.kv_read_budget or None
        self._reasons: list[str] = []

    def choose(self, texts: Sequence[Path], passages: int | None, seed: int, say: Callable[[str], None]) -> str:
        """Return the config's text."""
        goal = self._goal
        self._reasons = [
            f"Asked: {format_count(goal.concurrency, 'sequence')} of {goal.context:,} tokens "
            f"in {format_size(goal.memory)}, at a KL of at most {goal.max_kl:g}.",
            f"The weights take {format_size(self._weight_bytes)} and the process {format_size(WORKING_BYTES)}, "
            f"which leaves {format_size(max(0, self._room))} for the pool.",
        ]
        formats = [Candidate(name, read_budget=self._read_budget) for name in FORMATS]
        whole = [each for each in formats if self._whole_bytes(each) <= self._room]
        if EXACT in whole:
            self._reasons.append(f"The exact cache fits: it needs {format_size(self._whole_bytes(EXACT))}.")
            return self._config_text(EXACT)
        short = [each for each in formats if each not in whole]
        self._reasons += [f"{each.name}: needs {format_size(self._whole_bytes(each))}." for each in short]
        self._evaluator = cache(lambda: Evaluator(self._settings, self._sample(passages, seed), texts, say))
        chosen = self._truest(whole, "that keep every row") or self._overflowing()
        if chosen := chosen or self._truest(self._dropping(short), "that fit"):
            return self._config_text(chosen)
        for reason in self._reasons:
            say(reason)
        enough = self._whole_bytes(EXACT) + self._weight_bytes + WORKING_BYTES
        remedies = "lower --context or --concurrency, raise --max-kl" if self._room > 0 else self._smaller_weights
        if formats[0] in whole:  # which is exact but for its read budget
            raise KvtideError("nothing is within --max-kl; raise that, or raise or leave out --kv-read-budget")
        raise KvtideError(
            f"nothing fits; {remedies}, or raise --memory: the exact cache needs {-(-enough // 2**20)}MiB"
        )

    def _truest(self, candidates: Sequence[Candidate], among: str) -> Candidate | None:
        within = self._measure(candidates)
        if best := min(within, key=within.__getitem__, default=None):
            self._reasons.append(f"Chosen: {best.name}, which has the least KL of those {among}.")
        return best

    def _overflowing(self) -> Candidate | None:
        """The file changes no answer, so its read budgets are measured in a pool."""
        goal, rows = self._goal, self._read_budget
        if not self._settings.kv_overflow:
            return None
        if self._pool_tokens(EXACT, count=1) >= goal.context:
            self._reasons.append("The overflow: it takes only a sequence that is longer than the whole pool.")
            return None
        budgets = [rows] if rows else [goal.context // share for share in _READ_SHARES]
        reading = [Candidate(read_budget=budget) for budget in budgets if budget >= LEAST_ROWS]
        within = self._measure([each for each in reading if self._pool_tokens(each) >= LEAST_ROWS])
        best = next(iter(within), None if rows else EXACT)
        if not best or (pool_tokens := self._pool_tokens(best)) < LEAST_ROWS:
            self._reasons.append("The overflow: no pool beside it fits, or its read budget is above the bound.")
            return None
        chosen = replace(best, pool_tokens=pool_tokens)
        self._reasons.append(f"Chosen: {chosen.name}, which keeps every row and reads the fewest within the bound.")
        return chosen

    def _dropping(self, short: Sequence[Candidate]) -> list[Candidate]:
        """No request can both drop rows and skip pages."""
        budgets = {} if self._read_budget else {each.format: self._budget(each.format) for each in short}
        return [Candidate(name, policy, rows) for name, rows in budgets.items() if rows > 0 for policy in POLICIES]

    def _measure(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """The KL of those that are within the bound."""
        if not (candidates and self._goal.max_kl):
            return {}
        evaluator = self._evaluator()
        is_first = not evaluator.rows
        evaluator.measure(candidates)
        if is_first:
            self._reasons.append("Measured " + describe(evaluator.report([])).replace("\n", ", ") + ":")
        self._reasons += self._verdicts(evaluator, candidates)
        divergences = {each: evaluator.rows[each].quality.kl for each in candidates if each in evaluator.rows}
        return {each: kl for each, kl in divergences.items() if kl <= self._goal.max_kl}

    def _block_bytes(self, page_format: PageFormat) -> int:
        return self._config.cache.in_format(page_format).block_bytes

    def _sketch_bytes(self, candidate: Candidate) -> int:
        """For each block, of the pool or of the overflow."""
        return self._config.sketch_bytes if candidate.read_budget else 0

    def _pool_blocks(self, candidate: Candidate, *, overflows: bool) -> int:
        in_file = overflows * self._blocks(candidate.format)[0] * self._sketch_bytes(candidate)
        return (self._room - in_file) // (self._block_bytes(candidate.format) + self._sketch_bytes(candidate))

    def _pool_tokens(self, candidate: Candidate, count: int | None = None) -> int:
        """Beside the overflow, once `count` sequences, or all, have their windows and state."""
        beside = self._blocks(candidate.format)[1] // self._goal.concurrency * (count or self._goal.concurrency)
        return (self._pool_blocks(candidate, overflows=True) - beside) * BLOCK_TOKENS

    def _blocks(self, page_format: PageFormat) -> tuple[int, int]:
        """That all sequences need: for rows that retention can drop, and for their windows and state."""
        goal, layout = self._goal, self._config.cache.in_format(page_format)
        rows = goal.concurrency * blocks_for(goal.context)
        if not (snapshots := SnapshotLayout.of(layout, goal.context)):
            return rows, 0
        spare = (goal.concurrency - 1) * len(layout.groups) + layout.state.num_blocks  # or the last is not admitted
        return rows * snapshots.has_table, goal.concurrency * snapshots.most_blocks(goal.context) + spare

    def _whole_bytes(self, candidate: Candidate) -> int:
        block_cost = self._block_bytes(candidate.format) + self._sketch_bytes(candidate)
        return sum(self._blocks(candidate.format)) * block_cost

    def _budget(self, page_format: PageFormat) -> int:
        left = self._room // self._block_bytes(page_format) - self._blocks(page_format)[1]
        return left // self._goal.concurrency * BLOCK_TOKENS

    def _sample(self, passages: int | None, seed: int) -> Sample:
        """The end of a sequence of the wanted length, where a budget has dropped the most."""
        length = self._goal.context
        scored = min(Sample.scored, length // 4)
        sample = Sample(context=length - scored - 1, scored=scored, seed=seed)
        has_room = _LEAST_CONTEXT_FOR_FACTS <= sample.context <= longest_alike(self._config, length) - 2 * Sample.scored
        count = passages or min(8, max(2, _MEASURED_TOKENS // length))
        return replace(sample, passages=count, recall_passages=int(has_room))

    def _verdicts(self, evaluator: Evaluator, candidates: Sequence[Candidate]) -> Iterator[str]:
        for candidate in candidates:
            if (row := evaluator.rows.get(candidate)) is None:
                yield f"{candidate.name}: {evaluator.refused[candidate]}."
                continue
            verdict = "within" if row.quality.kl <= self._goal.max_kl else "above"
            facts = f"; recalls {_recalled(row)} facts, the exact cache {_recalled(evaluator.rows[EXACT])}"
            error = f" +/- {format_kl(row.quality.kl_standard_error)}" if row.quality.kl_standard_error else ""
            measured = f"KL {format_kl(row.quality.kl)}{error}, {verdict} the bound"
            yield f"{candidate.name}: {measured}{facts if row.quality.recall else ''}."

    def _config_text(self, chosen: Candidate) -> str:
        block_bytes, overflows = self._block_bytes(chosen.format), bool(chosen.pool_tokens)
        num_blocks = self._pool_blocks(chosen, overflows=overflows)  # what is to spare caches prefixes
        given = self._settings.model_dump(mode="json", include=KEPT_SETTINGS, exclude_defaults=True)
        if overflows:
            file_bytes = self._blocks(chosen.format)[0] * block_bytes
            given |= {"kv_overflow": self._settings.kv_overflow, "kv_overflow_bytes": file_bytes}
        for name in ("model", "kv_gates", "kv_overflow"):  # the server may start in another folder
            if name in given and (path := Path(given[name]).expanduser()).exists():
                given[name] = str(path.absolute())
        values = given | {
            "max_model_len": self._goal.context,
            "max_num_seqs": self._goal.concurrency,
            "kv_cache_memory_bytes": num_blocks * (block_bytes + self._sketch_bytes(chosen)),
            "kv_cache_dtype": "auto" if chosen.format == "float16" else chosen.format,
            "kv_read_budget": chosen.read_budget,
            "kv_retention": chosen.retention,
            "kv_budget": chosen.budget,
        }
        comments = [
            line
            for reason in self._reasons
            for line in textwrap.wrap(" ".join(reason.split()), 118, initial_indent="# ", subsequent_indent="#   ")
        ]
        # JSON's strings are YAML's too.
        lines = [
            f"{flag(name)[2:]}: {json.dumps(value, ensure_ascii=False)}"
            for name, value in values.items()
            if value is not None
        ]
        return "\n".join([_HEADER, *comments, f"version: {CONFIG_VERSION}", *lines, ""])


def check_config_path(path: Path, inputs: Sequence[Path]) -> Path:
    path = check_output(path, inputs)
    if path.is_file() and path.stat().st_size and not path.read_bytes().startswith(_HEADER.encode()):
        raise KvtideError(f"{path} was not written by kvtide tune; delete it, or choose another --output")
    return path


def _recalled(row: Row) -> str:
    recall = row.quality.recall
    return f"{sum(each.recalled for each in recall)} of {sum(each.planted for each in recall)}"
