"""The engine's state for a request and for each of its samples."""

import math
import sys
from dataclasses import dataclass, field
from itertools import takewhile

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.guide import Guide
from kvtide.engine.logprobs import Logprobs
from kvtide.engine.request import FinishReason, Request
from kvtide.engine.sampler import LogitEdits, has_penalties, splitmix64
from kvtide.engine.shares import Call
from kvtide.engine.speculation.drafter import NO_GUESS, Drafter, Guess
from kvtide.kv.groups.base import Allocation


@dataclass(slots=True, eq=False)
class SequenceGroup:
    """What the samples of one request share."""

    request: Request
    arrival: int  # counts requests
    max_len: int  # prompt included
    end_tokens: frozenset[int]  # they stop a sample, as do the request's own stop tokens
    prompt_logprobs: Logprobs  # of tokens 1, 2, ...
    seed: int
    unfinished: list["Sequence"] = field(default_factory=list)
    cached_tokens: int | None = None  # None until the prompt is computed

    @property
    def first_unscored(self) -> int | None:
        """The position whose logits the next prompt logprob needs, if any is still wanted."""
        if self.request.params.prompt_logprobs is None or len(self.prompt_logprobs) == len(self.request.prompt) - 1:
            return None
        return len(self.prompt_logprobs)


class Sequence:
    """One sample. It has no phases: its computed tokens catch up with its known tokens, and then it draws one."""

    def __init__(
        self, group: SequenceGroup, index: int, call: "Call[Sequence]", kv: Allocation, edits: LogitEdits | None
    ) -> None:
        request, params = group.request, group.request.params
        self.group = group
        self.index = index
        self.call = call
        self.kv = kv
        self.tokens = kv.tokens
        self.params = params
        self.prompt_len = len(request.prompt)
        self._last_computed = max(self.prompt_len, group.max_len - 1)  # the last token is only drawn
        self.rank = (*call.rank, group.arrival, index)
        self.seed = splitmix64(group.seed, index)
        self.edits = edits
        self.reader = request.new_reader() if request.new_reader else None
        self.text = self.reader or (request.new_text_stream() if request.new_text_stream else None)
        self.guide = Guide(request.grammar) if request.grammar else None
        self.drafter: Drafter | None = None
        self._least_odds = 0.5  # that paid in its last step
        self.is_running = False
        self.times_overtaken = 0
        self.last_token_time: float | None = None

    @property
    def num_pending(self) -> int:
        table = self.kv.table
        return len(self.tokens) - table.num_computed - table.num_dropped - self.kv.num_ahead or 1

    @property
    def is_drawing(self) -> bool:
        """Whether the running step draws its next token, which then counts as pending."""
        kv = self.kv
        return kv.num_ahead > 0 and kv.num_computed + kv.num_ahead == len(self.tokens)

    @property
    def reads_last_token(self) -> bool:
        """Whether it must know a token to say how the one after that is drawn."""
        return bool(self.guide) or has_penalties(self.params) or self.num_unforced < 2

    @property
    def has_forced_draft(self) -> bool:
        """Whether its grammar leaves no choice for the next token that a step could be planned to draw."""
        needed = 1 + self.is_drawing
        return bool(self.guide and self.guide.draft.odds[:needed] == [1] * needed)

    @property
    def waits_for_draw(self) -> bool:
        """Whether no step should be planned until the running one has drawn its token.

        A grammar makes its drafts from that token. And a step is dropped if its mask comes late, which only plain rows
        allow: a state or a sum of attention would have taken the token twice.
        """
        return bool(self.guide) and (self.has_forced_draft or self.kv.recomputes_drafts or not self.kv.is_dense)

    @property
    def num_uncached(self) -> int:
        return self.prompt_len - self.kv.table.reused_until

    @property
    def num_computed(self) -> int:
        return self.kv.num_computed + self.kv.num_ahead

    @property
    def num_drawn(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def num_to_draw(self) -> int | None:
        group, params = self.group, self.params
        has_ends = group.end_tokens or params.stop_tokens or params.stop
        may_end_sooner = has_ends and self.prompt_len + params.min_tokens < group.max_len
        return None if may_end_sooner else group.max_len - len(self.tokens)

    @property
    def num_ready(self) -> int:
        kv = self.kv
        if kv.is_resuming or (self.guide and self.guide.masks is None):
            return 0
        if kv.num_ahead and (kv.is_at_boundary or kv.num_computed + kv.num_ahead >= self._last_computed):
            return 0
        return 1 if self.num_pending == 1 else max(0, kv.group.computable(kv) - kv.num_ahead)

    @property
    def forced_token(self) -> int | None:
        return self.reader.forced_token if self.reader else None

    @property
    def num_unforced(self) -> int:
        """How many of the next draws are sure to be free and to follow one another, and so may be planned at once."""
        if self.params.logprob_token_ids:
            return 1
        return self.reader.num_unforced if self.reader else sys.maxsize

    @property
    def max_draft(self) -> int:
        if not self.drafter:
            return 0
        room = min(self.group.max_len - len(self.tokens), self.num_unforced) - 1
        most = min(self.drafter.max_tokens, self.kv.max_draft, room)
        if self.kv.recomputes_drafts:  # a reply that ended beyond the boundary would leave no snapshot there
            most = min(most, BLOCK_TOKENS - 1 - len(self.tokens) % BLOCK_TOKENS)
        if self.is_drawing:  # recording the running step takes back the blocks beyond its token
            most = min(most - 1, BLOCK_TOKENS - 1 - len(self.tokens) % BLOCK_TOKENS)
        return max(0, min(most, self.edits.max_draft) if self.edits else most)

    def guess(self, least_odds: float) -> Guess:
        """What it could draft. A grammar's draft was made with its masks, by the odds of the step before."""
        self._least_odds = least_odds
        if not self.guide:
            return self.guess_freely()
        count = 0 if self.is_drawing else self.max_draft
        return Guess(self.guide.draft.tokens[:count], self.guide.draft.odds[:count])

    def guess_freely(self) -> Guess:
        """Without regard to its grammar."""
        if not self.drafter or not (guess := self.drafter.guess(self._least_odds)).tokens:
            return NO_GUESS
        if self.is_drawing:  # the first is a guess at that draw
            guess = Guess(guess.tokens[1:], [math.prod(guess.odds[:2]), *guess.odds[2:]])
        tokens = [*takewhile(lambda token: not self._ends_it(token), guess.tokens[: self.max_draft])]
        return Guess(tokens, guess.odds[: len(tokens)])

    def remember(self) -> None:
        """Leave its text for later drafts: only what was computed for it, so a chat's history is added once."""
        request = self.group.request
        if self.drafter and request.leaves_text and request.kv_cache.store:
            num_old = self.prompt_len if self.index else self.group.cached_tokens or 0
            self.drafter.remember(len(self.tokens) - num_old, request.tenant)

    def append(self, token: int) -> tuple[str, FinishReason | None]:
        """Take a drawn token. Return its text, and the reason if it is the last."""
        self.tokens.append(token)
        if self.edits:
            self.edits.observe(token)
        if self.drafter:
            self.drafter.observe(token)
        text = ""
        reason: FinishReason | None = "length" if len(self.tokens) >= self.group.max_len else None
        if self._ends_it(token):
            reason = "stop"
        elif self.text:
            text = self.text.push(token, len(self.tokens) - self.prompt_len > self.params.min_tokens)
            if self.text.stopped:
                return text, "stop"
        if reason and self.text:
            text += self.text.flush()
            if self.text.stopped:  # a reader learns only now that what it held back is text
                return text, "stop"
        return text, reason

    def _ends_it(self, token: int) -> bool:
        return token in self.group.end_tokens or token in self.params.stop_tokens
