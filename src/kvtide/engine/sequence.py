"""The engine's state for a request and for each of its samples."""

import secrets
from dataclasses import dataclass, field

from kvtide.engine.guide import Guide
from kvtide.engine.logprobs import Logprobs
from kvtide.engine.request import FinishReason, Prepared, Request
from kvtide.engine.sampler import splitmix64
from kvtide.engine.scheduling.shares import Call
from kvtide.engine.speculate import PromptLookup
from kvtide.kv.groups.compacted.rows import KeptRows


@dataclass(slots=True, eq=False)
class Group:
    """What the samples of one request share."""

    request: Request
    arrival: int  # counts requests
    max_len: int  # prompt included
    end_tokens: frozenset[int]  # they stop a sample, as do the request's own stop tokens
    prompt_logprobs: Logprobs  # of tokens 1, 2, ...
    unfinished: list["Sequence"] = field(default_factory=list)
    has_started: bool = False
    cached_tokens: int | None = None  # None until the prompt is computed

    @property
    def first_unscored(self) -> int | None:
        """The position whose logits the next prompt logprob needs, if any is still wanted."""
        if self.request.params.prompt_logprobs is None or len(self.prompt_logprobs) == len(self.request.prompt) - 1:
            return None
        return len(self.prompt_logprobs)


class Sequence:
    """One sample. It has no phases: its computed tokens catch up with its known tokens, and then it draws one."""

    def __init__(self, group: Group, index: int, call: Call, prepared: Prepared) -> None:
        request, params = group.request, group.request.params
        self.group = group
        self.index = index
        self.call = call
        self.table = prepared.table.fork()
        self.table.is_first_run, self.table.is_warming = index == 0, request.is_warming
        self.tokens = self.table.tokens
        self.params = params
        self.prompt_len = len(request.prompt)
        self.rank = (*call.rank, group.arrival, index)  # among its tenant's; lower first
        self.seed = splitmix64(secrets.randbits(64) if params.seed is None else params.seed, index)
        self.edits = prepared.edits.fork() if prepared.edits else None
        self.lookup: PromptLookup | None = None
        self.kept: KeptRows | None = None  # under a retention policy; `table` then covers only the rows that it keeps
        self.text = request.new_text_stream() if request.new_text_stream else None
        self.guide = Guide(request.grammar) if request.grammar else None
        self.times_overtaken = 0
        self.computed_before = 0  # the furthest that it had come when it was preempted
        self.last_token_time: float | None = None

    @property
    def is_running(self) -> bool:
        return bool(self.table.blocks)

    @property
    def awaits_mask(self) -> bool:
        return self.guide is not None and self.guide.mask is None

    @property
    def awaits_packed_rows(self) -> bool:
        return self.kept is not None and self.kept.load_wait is not None

    @property
    def num_computed(self) -> int:
        return self.table.num_computed + self.table.num_dropped

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.table.num_computed - self.table.num_dropped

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
        return text, reason
