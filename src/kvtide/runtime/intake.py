"""From a prompt or a conversation to a request for the engine. The server and the library share it."""

import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.guide import Grammar
from kvtide.engine.request import Delta, Request
from kvtide.kv.snapshots.places import Place
from kvtide.kv.table import CacheOptions
from kvtide.runtime.loading import Runtime
from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import InvalidRequestError
from kvtide.text.chat.boundaries import BoundaryFinder
from kvtide.text.chat.conversation import Chat, assistant_message
from kvtide.text.chat.dialect import Dialect
from kvtide.text.chat.parser import Answer, Expectation, ReplyParser, assemble
from kvtide.text.grammar.source import Constraint, GrammarWriter

if TYPE_CHECKING:
    from kvtide.text.grammar.matchers import Matchers

_PLAIN = Expectation(thinking="never")
_PLACES: tuple[Place, ...] = ("system", "message", "turn", "turn")  # of each of the Boundaries


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a request has beside its prompt."""

    params: SamplingParams
    priority: int = 0
    cache_salt: str = ""
    tenant: str = ""
    kv_cache: CacheOptions = field(default_factory=CacheOptions)
    leaves_text: bool = True
    skip_special_tokens: bool = True
    structure_field: str = "structured_outputs"  # where the client put params.structured_outputs


@dataclass(frozen=True)
class Turn:
    """A chat's request, and how to read its reply. The constraint has yet to be compiled."""

    request: Request
    constraint: Constraint | None
    chat: Chat
    expected: Expectation
    _stem: str = field(default_factory=lambda: secrets.token_hex(10))

    def call_id(self, sample: int, number: int) -> str:
        return f"call_{self._stem}{sample:02x}{number:02x}"

    def read(self, text: str, sample: int = 0) -> Answer:
        return assemble(ReplyParser(self.expected).feed(text, is_last=True), partial(self.call_id, sample))


class Intake:
    """Safe to share between threads."""

    def __init__(self, runtime: Runtime) -> None:
        self.dialect = Dialect(runtime.tokenizer)
        self._tokenizer = runtime.tokenizer
        self._engine = runtime.engine
        self._caches_prefixes = runtime.settings.enable_prefix_caching
        needs_places = self._caches_prefixes and runtime.engine.cache.needs_places
        self._boundaries = BoundaryFinder(self._tokenizer, self.dialect) if needs_places else None

    def completion(self, prompt: str | list[int], options: Options, add_special_tokens: bool = True) -> Request:
        if isinstance(prompt, str):
            limit = self._engine.context_length(options.kv_cache)
            prompt = self._tokenizer.encode(prompt, add_special_tokens, context_length=limit)
        return self._request(prompt, options, None, True, frozenset())

    def completion_constraint(self, options: Options) -> Constraint | None:
        return self._constraint(options, _PLAIN, None)

    def turn(self, chat: Chat, options: Options) -> Turn:
        text = self.dialect.render(chat)
        prompt = self._tokenizer.encode_rendered(text, self._engine.context_length(options.kv_cache))
        expected = self.dialect.expect(chat, text)
        is_forced = options.params.structured_outputs or chat.choice.mode == "required"
        if is_forced and not self.dialect.thought_format:
            expected = replace(expected, thinking="never")
        if banned := self.dialect.banned_tokens(chat):
            biases = {**options.params.logit_bias, **dict.fromkeys(banned, -100)}
            options = replace(options, params=replace(options.params, logit_bias=biases))
        shown = expected.calls.markers if expected.calls else frozenset()
        if expected.thinking != "never":
            shown |= expected.thought.markers
        # A grammar counts the space that a SentencePiece tokenizer would take off the front.
        is_verbatim = chat.continue_final_message or bool(options.params.structured_outputs)
        request = self._request(prompt, options, chat, is_verbatim, shown)
        return Turn(request, self._constraint(options, expected, chat), chat, expected)

    def make_warming(self, request: Request) -> None:
        """What is warmed is often a document, to which later requests add their questions in the same message."""
        request.is_warming = True
        if self._boundaries and (end := self._boundaries.end_of_text(request.prompt)):
            request.places = [*request.places, (end, "system")]

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        return self._matchers.compile(constraint)  # type: ignore[return-value]  # Future is invariant

    def next_turn(self, turn: Turn, said: Sequence[Delta]) -> Request | None:
        """A request that computes the reply as the next prompt will have it, if the model wrote it otherwise.

        The template spells a call in its own way, and may leave reasoning out. To put the model's spelling into the
        next prompt instead would make that prompt, and so its answer, depend on what this server remembers.
        """
        chat, request, answer = turn.chat, turn.request, turn.read("".join(delta.text for delta in said))
        if said[-1].finish_reason != "stop" or (self._engine.stats.waiting and not answer.calls):
            return None
        replies = [message for message in chat.messages if message["role"] == "assistant"]
        comes_back = not replies or any(message.get("reasoning_content") for message in replies)
        reply = assistant_message(answer.text, answer.reasoning if comes_back else None, answer.calls)
        try:
            sequel = self.dialect.render_sequel(chat, reply)
            prompt = self._tokenizer.encode_rendered(sequel, self._engine.context_length(request.kv_cache))[:-1]
            del prompt[len(prompt) // BLOCK_TOKENS * BLOCK_TOKENS :]
            if prompt == [*request.prompt, *(token for delta in said for token in delta.tokens)][: len(prompt)]:
                return None
            params = SamplingParams(max_tokens=0)
            next_turn = Request(prompt, params, request.priority, request.cache_salt, request.tenant)
            next_turn.kv_cache, next_turn.leaves_text = request.kv_cache, request.leaves_text
            next_turn.trace.is_ours = True
            if self._boundaries:
                next_turn.places = [(len(prompt), "turn")]
            next_turn.is_warming = not answer.calls  # results are sure to come back, but a further question is not
            self._engine.prepare(next_turn)
        except InvalidRequestError:
            return None
        return next_turn

    def wants_next_turn(self, turn: Turn) -> bool:
        chat, request = turn.chat, turn.request
        is_whole_turn = chat.add_generation_prompt and not chat.continue_final_message
        is_cached = self._caches_prefixes and request.kv_cache.retention in (None, "none")
        return bool(chat.tools) and is_whole_turn and is_cached and request.params.n == 1

    def close(self) -> None:
        if "_matchers" in vars(self):
            self._matchers.close()

    @cached_property
    def _matchers(self) -> "Matchers":
        from kvtide.text.grammar.matchers import Matchers

        config = self._engine.config
        return Matchers(self._tokenizer.folder, config.vocab_size, config.eos_token_ids)

    def _request(
        self, prompt: list[int], options: Options, chat: Chat | None, continues_prompt: bool, shown: frozenset[str]
    ) -> Request:
        request = Request(prompt, options.params, options.priority, options.cache_salt, options.tenant)
        request.kv_cache, request.leaves_text = options.kv_cache, options.leaves_text
        if self._boundaries:
            found = self._boundaries.find(prompt, chat)
            request.places = sorted((at, place) for at, place in zip(found, _PLACES, strict=True) if at)
        self._engine.prepare(request)
        request.new_text_stream = self._tokenizer.stream_factory(
            prompt,
            options.params.stop,
            continues_prompt=continues_prompt,
            skip_special_tokens=options.skip_special_tokens,
            shown=shown,
        )
        return request

    def _constraint(self, options: Options, expected: Expectation, chat: Chat | None) -> Constraint | None:
        writer = GrammarWriter(self._tokenizer.special_ids, expected)
        constraint = writer.write(options.params.structured_outputs, options.structure_field, chat)
        if constraint and options.params.min_tokens:
            message = f"min_tokens cannot be met together with {constraint.field}, which decides where the reply ends"
            raise InvalidRequestError(message, "min_tokens")
        return constraint and constraint._replace(tenant=options.tenant, salt=options.cache_salt)
