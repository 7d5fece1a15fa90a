"""The engine's state for a request and for each of its samples."""

import sys
from dataclasses import dataclass, field

from kvtide.engine.guide import Guide
from kvtide.engine.logprobs import Logprobs
from kvtide.engine.request import FinishReason, Request
from kvtide.engine.sampler import LogitEdits, has_penalties, splitmix64
from kvtide.engine.shares import Call
from kvtide.engine.speculate import PromptLookup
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
        self.rank = (*call.rank, group.arrival, index)
        self.seed = splitmix64(group.seed, index)
        self.edits = edits
        self.reader = request.new_reader() if request.new_reader else None
        self.text = self.reader or (request.new_text_stream() if request.new_text_stream else None)
        self.guide = Guide(request.grammar) if request.grammar else None
        # Whether it can draw a token before the one ahead of it is known: penalties and masks depend on that one.
        self.can_run_ahead = not (has_penalties(params) or request.grammar or request.forced)
        self.lookup: PromptLookup | None = None
        self.is_running = False
        self.times_overtaken = 0
        self.last_token_time: float | None = None

    @property
    def num_pending(self) -> int:
        table = self.kv.table
        return len(self.tokens) - table.num_computed - table.num_dropped

    @property
    def num_uncached(self) -> int:
        return self.prompt_len - self.kv.table.reused_until

    @property
    def num_computed(self) -> int:
        return self.kv.num_computed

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
        if self.kv.is_resuming or (self.guide and self.guide.mask is None):
            return 0
        return 1 if self.num_pending == 1 else self.kv.group.computable(self.kv)

    @property
    def forced_token(self) -> int | None:
        return self.reader.forced_token if self.reader else None

    @property
    def num_unforced(self) -> int:
        """How many of the next draws are sure to be free and to follow one another, and so may be planned at once."""
        if self.params.logprob_token_ids:
            return 1
        return self.reader.num_unforced if self.reader else sys.maxsize

    def draft(self, limit: int, min_odds: float) -> list[int]:
        if not self.lookup or (self.num_pending > 1 and len(self.tokens) == self.prompt_len):
            return []
        room = min(self.group.max_len - len(self.tokens), self.num_unforced) - 1
        return self.lookup.draft(min(limit, self.kv.max_draft, room), min_odds)

    def append(self, token: int) -> tuple[str, FinishReason | None]:
        """Take a drawn token. Return its text, and the reason if it is the last."""
        self.tokens.append(token)
        if self.edits:
            self.edits.observe(token)
        text = ""
        reason: FinishReason | None = "length" if len(self.tokens) >= self.group.max_len else None
        if token in self.group.end_tokens or token in self.params.stop_tokens:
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
