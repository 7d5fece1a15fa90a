"""Shares a step's tokens among the running sequences."""

from collections import Counter, defaultdict
from typing import NamedTuple

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.config import EngineConfig
from kvtide.engine.scheduling.shares import Share
from kvtide.engine.sequence import Sequence
from kvtide.engine.speculate import break_even_odds
from kvtide.kv.cache import KVCache

_LONG_PROMPT_STEPS = 8
_TURN_SECONDS = 0.08  # of a step, for a flow that holds up a smaller one
_LONE_TURNS = 3  # in a step of bulk work that is alone, for which a newcomer has to wait


class Chunk(NamedTuple):
    """A sequence's part of a step: some of its known tokens, then guesses at the next."""

    sequence: Sequence
    num_known: int
    draft: list[int]


class TokenBudget:
    """Each tenant has two flows: its bulk work, which is long prompts and calls with many samples, and the rest.

    Tenants have equal shares of the step, as a tenant's flows have of its share. What one leaves goes to the others.
    """

    def __init__(self, config: EngineConfig, cache: KVCache) -> None:
        self._config = config
        self._cache = cache
        self._turn_tokens = config.max_num_batched_tokens  # as many as take _TURN_SECONDS

    def observe(self, num_tokens: int, seconds: float) -> None:
        """Fewer rows than a block's cost about as much, since the time then goes to reading the weights."""
        if num_tokens >= BLOCK_TOKENS and seconds > 0:
            self._turn_tokens = max(BLOCK_TOKENS, int(num_tokens * _TURN_SECONDS / seconds))

    def split(self, running: list[Sequence]) -> list[Chunk]:
        budget = self._config.max_num_batched_tokens
        flows: defaultdict[tuple[Share, bool], list[Sequence]] = defaultdict(list)
        for sequence in running:
            if not (call := sequence.call).is_paused:
                flows[call.share, call.has_surplus or self._is_long_prompt(sequence)].append(sequence)
        if len(flows) < 2:
            is_bulk = any(is_bulk for _, is_bulk in flows)
            most = _LONE_TURNS * self._turn_tokens if is_bulk else budget
            return self._fill(next(iter(flows.values()), []), min(most, budget))
        demands = {name: sum(sequence.num_pending for sequence in flow) for name, flow in flows.items()}
        most = max(self._turn_tokens, min(demands.values()))
        num_flows = Counter(share for share, _ in flows)
        weights = {name: 2 // num_flows[name[0]] for name in flows}
        weight_left = sum(weights.values())
        chunks: list[Chunk] = []
        for name in sorted(flows, key=lambda name: demands[name] / weights[name]):
            own = self._fill(flows[name], min(most, -(-budget * weights[name] // weight_left)))
            budget -= sum(chunk.num_known + len(chunk.draft) for chunk in own)
            weight_left -= weights[name]
            chunks += own
        return sorted(chunks, key=lambda chunk: chunk.num_known > 1)

    def _is_long_prompt(self, sequence: Sequence) -> bool:
        num_new = sequence.prompt_len - sequence.table.reused_until
        return num_new > _LONG_PROMPT_STEPS * self._config.max_num_batched_tokens and sequence.num_pending > 1

    def _fill(self, flow: list[Sequence], budget: int) -> list[Chunk]:
        """Decoding comes first, then prompts, then drafts."""
        decoding = [sequence for sequence in flow if sequence.num_pending == 1 and not sequence.awaits_mask]
        if len(decoding) > budget:
            decoding = sorted(decoding, key=lambda sequence: sequence.last_token_time or 0)[:budget]
        budget -= len(decoding)
        prefills = self._prefill(flow, budget) if budget and len(decoding) < len(flow) else []
        budget -= sum(chunk.num_known for chunk in prefills)
        min_odds = break_even_odds(len(decoding))
        chunks = []
        for sequence in decoding:
            draft = self._draft(sequence, budget, min_odds) if sequence.lookup else []
            budget -= len(draft)
            chunks.append(Chunk(sequence, 1, draft))
        return chunks + prefills

    def _prefill(self, flow: list[Sequence], budget: int) -> list[Chunk]:
        """Half goes to the best-ranked prompt, so none starves; the rest to the shortest, so those answer soon."""
        behind = (other for other in flow if other.num_pending > 1 and not other.awaits_packed_rows)
        wants = {other: self._cache.computable(other.table) for other in behind}
        prompts = [sequence for sequence, count in wants.items() if count and not sequence.awaits_mask]
        if not prompts:
            return []
        shares = {prompts[0]: min(wants[prompts[0]], (budget + 1) // 2)}
        budget -= shares[prompts[0]]
        for sequence in sorted(prompts, key=lambda other: (other.call.priority, wants[other])):
            if budget == 0:
                break
            extra = min(budget, wants[sequence] - shares.get(sequence, 0))
            shares[sequence] = shares.get(sequence, 0) + extra
            budget -= extra
        for sequence, count in shares.items():
            self._cache.claim(sequence.table, count)
        return [Chunk(sequence, count, []) for sequence, count in shares.items()]

    def _draft(self, sequence: Sequence, budget: int, min_odds: float) -> list[int]:
        assert sequence.lookup
        limit = min(self._config.speculate, budget, sequence.group.max_len - len(sequence.tokens) - 1)
        num_rows = len(sequence.table.tokens)
        if sequence.kept:  # a guess may neither cross a boundary nor be observed
            limit = min(limit, sequence.kept.plan.budget - sequence.kept.plan.num_observers - num_rows)
        draft = sequence.lookup.draft(limit, min_odds)
        return draft if self._cache.grow(sequence.table, num_rows + len(draft)) else []
