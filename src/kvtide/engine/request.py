"""What goes into the engine and what comes out."""

import time
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from kvtide.contract.step import Floats
from kvtide.engine.guide import Grammar
from kvtide.engine.logprobs import Logprobs
from kvtide.engine.sampler import LogitEdits
from kvtide.kv.snapshots.places import Place
from kvtide.kv.table import BlockTable, CacheOptions
from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import KvtideError
from kvtide.telemetry.stats import Trace

FinishReason = Literal["stop", "length"]


class TextStream(Protocol):
    """Turns one sample's tokens into text. The engine drives it, so a stop string ends a sequence in its step."""

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared."""

    @property
    def stop_string(self) -> str | None: ...

    def push(self, token: int, may_stop: bool) -> str:
        """Return the text that is now certain. Stop strings count only while `may_stop`."""

    def flush(self) -> str:
        """Return the text that was held back."""


class Reader(TextStream, Protocol):
    """A text stream that tells reasoning, text and calls apart, and so can close the reasoning at its budget."""

    @property
    def forced_token(self) -> int | None:
        """What the next token must be, if it is not free."""

    @property
    def num_unforced(self) -> int:
        """How many of the next tokens are free, whatever they turn out to be."""

    def take(self) -> tuple[list[Any], int]:
        """The pieces of the reply since the last call, and how many of its tokens were reasoning."""


@dataclass(frozen=True, slots=True)
class Prepared:
    """What all samples of a request start from. It grows with the request, so it is made off the engine's thread."""

    table: BlockTable  # with the prompt's keys
    edits: LogitEdits | None
    text: str  # see Speculator.prepare


@dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    priority: int = 0  # lower goes first, among its tenant's
    cache_salt: str = ""
    tenant: str = ""
    new_text_stream: Callable[[], TextStream] | None = None  # called once a sample; without it, deltas have no text
    new_reader: Callable[[], Reader] | None = None  # in its place
    arrival_time: float = field(default_factory=time.monotonic)
    kv_cache: CacheOptions = field(default_factory=CacheOptions)
    is_warming: bool = False  # it only fills the cache, and runs while no other request wants to
    is_handed_over: bool = False  # another server will write its reply, from the prompt's blocks in the tiers
    max_cached_tokens: int | None = None  # to report: a prefill server has computed the rest for this very request
    grammar: Grammar | None = None  # compiled by the caller, as from params.structured_outputs
    call: object = None  # the same for the requests of one API call, which queue as one and are paused together
    leaves_text: bool = True  # whether its tokens may be remembered, to explain later misses and to draft from
    places: Sequence[tuple[int, Place]] = ()  # numbers of prompt tokens after which a snapshot is likely to pay
    forced: Sequence[int] = ()  # its reply, for evaluation: these are drawn, and each delta has its prediction
    prepared: Prepared | None = None  # see Engine.prepare
    trace: Trace = field(default_factory=Trace)


class Prediction(NamedTuple):
    """What the model made of a forced token's place, and from how much of the cache."""

    logits: Floats
    num_blocks: int
    mean_rows: float  # of a head


@dataclass(slots=True)
class Delta:
    """What one step added to one sample of a request. A sample's last delta has a finish reason."""

    request: Request
    index: int  # which of the request's n samples
    tokens: MutableSequence[int]  # a stop token is listed here but adds no text; empty only if max_tokens is 0
    text: str
    logprobs: Logprobs | None
    # On each sample's first delta, if asked for: one for each prompt token but the first.
    prompt_logprobs: Logprobs | None
    cached_tokens: int  # of the prompt; the same for all samples
    finish_reason: FinishReason | None
    error: KvtideError | None = None  # the whole request has ended in this, and the delta holds nothing else
    prediction: Prediction | None = None
    # With a reader, `text` is all that the model wrote, and these are what the client gets: each a kind and its text.
    pieces: list[Any] = field(default_factory=list)
    reasoning_tokens: int = 0
    stop_string: str | None = None

    @property
    def stop_reason(self) -> str | int | None:
        """As in vLLM: which of the request's stop strings or stop tokens ended the sample."""
        if self.finish_reason != "stop":
            return None
        return self.stop_string or next((t for t in self.tokens[-1:] if t in self.request.params.stop_tokens), None)
