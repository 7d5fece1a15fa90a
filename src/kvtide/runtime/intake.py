"""From a prompt or a conversation to a request for the engine. The server and the library share it."""

import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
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
from kvtide.text.chat.parser import Expectation, assemble
from kvtide.text.grammar.source import Constraint, GrammarWriter
from kvtide.text.quoting import MARK
from kvtide.text.reader import ReaderConfig, ReplyReader
from kvtide.text.stream import StopStrings
from kvtide.text.unicode import whole_characters

if TYPE_CHECKING:
    from kvtide.text.grammar.matchers import Matchers

_PLAIN = Expectation(thinking="never")
_TAIL_TOKENS = 32  # of a prompt: enough to see whether it opens the reasoning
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
    is_handed_over: bool = False
    max_cached_tokens: int | None = None
    include_reasoning: bool = True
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


class Intake:
    """Safe to share between threads."""

    def __init__(self, runtime: Runtime) -> None:
        self.dialect = Dialect(runtime.tokenizer)
        self._tokenizer = runtime.tokenizer
        self._engine = runtime.engine
        self._variables = runtime.settings.default_chat_template_kwargs or {}
        self._caches_prefixes = runtime.settings.enable_prefix_caching
        needs_places = self._caches_prefixes and runtime.engine.cache.needs_places
        self._boundaries = BoundaryFinder(self._tokenizer, self.dialect) if needs_places else None

    def completion(self, prompt: str | list[int], options: Options, add_special_tokens: bool = True) -> Request:
        if isinstance(prompt, str):
            limit = self._engine.context_length(options.kv_cache)
            prompt = self._tokenizer.encode(prompt, add_special_tokens, context_length=limit)
        request = self._request(prompt, options, None)
        request.new_text_stream = new_stream = self._tokenizer.stream_factory(
            prompt, options.params.stop, continues_prompt=True, skip_special_tokens=options.params.skip_special_tokens
        )
        if options.params.thinking_token_budget is not None and not options.params.structured_outputs:
            # A completion's text is not taken apart: its reader only keeps the budget.
            expected = self.dialect.expect(Chat([]), self._tokenizer.decode(prompt[-_TAIL_TOKENS:], False))
            config = ReaderConfig(new_stream=new_stream, expected=expected, stop=StopStrings((), {}))
            request.new_reader = partial(ReplyReader, self._with_budget(config, options.params))
        return request

    def completion_constraint(self, options: Options) -> Constraint | None:
        return self._constraint(options, _PLAIN, None)

    def render(self, chat: Chat) -> str:
        return whole_characters(self.dialect.render(self._with_default_variables(chat)))

    def turn(self, chat: Chat, options: Options, *, checked: bool = False) -> Turn:
        """With `checked`, a call is given out only once it is complete and valid."""
        chat = self._with_default_variables(chat)
        text = self.render(chat)
        prompt = self._tokenizer.encode_rendered(text, self._engine.context_length(options.kv_cache))
        expected = self.dialect.expect(chat, text)
        expected, begun = _after_begun_reply(chat, text, expected)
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
        request = self._request(prompt, options, chat)
        new_stream = self._tokenizer.stream_factory(
            prompt,
            options.params.stop,
            continues_prompt=is_verbatim,
            skip_special_tokens=options.params.skip_special_tokens,
            shown=shown,
            scans_text=False,
        )
        config = ReaderConfig(
            new_stream=new_stream,
            expected=expected,
            stop=StopStrings(options.params.stop, {}),
            checked=checked,
            include_reasoning=options.include_reasoning,
        )
        request.new_reader = partial(ReplyReader, self._with_budget(config, options.params))
        if (constraint := self._constraint(options, expected, chat)) and begun:
            # Any text may come before a call, though the grammar of one that is required has none.
            constraint = constraint._replace(begun=begun, may_restart=constraint.field == "tools")
        return Turn(request, constraint, chat, expected)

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
        chat, request = turn.chat, turn.request
        answer = assemble((piece for delta in said for piece in delta.pieces), partial(turn.call_id, 0))
        if said[-1].finish_reason != "stop" or (self._engine.stats.waiting and not answer.calls):
            return None
        replies = [message for message in chat.messages if message["role"] == "assistant"]
        comes_back = not replies or any(message.get("reasoning_content") for message in replies)
        reply = assistant_message(answer.text, answer.reasoning if comes_back else None, answer.calls)
        try:
            sequel = whole_characters(self.dialect.render_sequel(chat, reply))
            prompt = self._tokenizer.encode_rendered(sequel, self._engine.context_length(request.kv_cache))[:-1]
            del prompt[len(prompt) // BLOCK_TOKENS * BLOCK_TOKENS :]
            cached = [*request.prompt, *(token for delta in said for token in delta.tokens)]
            if budget := self._engine.cache.read_budget(request.kv_cache):
                del cached[max(budget, len(request.prompt)) :]
            if prompt == cached[: len(prompt)]:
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

    def _with_default_variables(self, chat: Chat) -> Chat:
        return replace(chat, variables={**self._variables, **chat.variables}) if self._variables else chat

    def _with_budget(self, config: ReaderConfig, params: SamplingParams) -> ReaderConfig:
        if params.thinking_token_budget in (None, -1):
            return config
        closing = self._tokenizer.encode_exactly(config.expected.thought.ending)
        return replace(config, budget=params.thinking_token_budget, closing_tokens=closing)

    def _request(self, prompt: list[int], options: Options, chat: Chat | None) -> Request:
        request = Request(prompt, options.params, options.priority, options.cache_salt, options.tenant)
        request.kv_cache, request.leaves_text = options.kv_cache, options.leaves_text
        request.is_handed_over, request.max_cached_tokens = options.is_handed_over, options.max_cached_tokens
        if self._boundaries:
            found = self._boundaries.find(prompt, chat)
            request.places = sorted((at, place) for at, place in zip(found, _PLACES, strict=True) if at)
        self._engine.prepare(request)
        return request

    def _constraint(self, options: Options, expected: Expectation, chat: Chat | None) -> Constraint | None:
        writer = GrammarWriter(self._tokenizer.special_ids, expected)
        constraint = writer.write(options.params.structured_outputs, options.structure_field, chat)
        if constraint and options.params.min_tokens:
            message = f"min_tokens cannot be met together with {constraint.field}, which decides where the reply ends"
            raise InvalidRequestError(message, "min_tokens")
        return constraint and constraint._replace(tenant=options.tenant, salt=options.cache_salt)


@contextmanager
def naming_prompt(index: int, num_prompts: int) -> Iterator[None]:
    """Has an error say which of several prompts is at fault."""
    try:
        yield
    except InvalidRequestError as error:
        if num_prompts == 1 or error.field not in ("prompt", "prompts", "messages"):
            raise
        raise InvalidRequestError(f"{error.field}[{index}]: {error}", error.field, error.code) from error


def _after_begun_reply(chat: Chat, prompt: str, expected: Expectation) -> tuple[Expectation, str]:
    """What is still to come, and the part of the answer that the client has written, as the prompt has it."""
    if not chat.continue_final_message:
        return expected, ""
    begun, thought = whole_characters(chat.messages[-1]["content"]), expected.thought
    if begun.lstrip().startswith(thought.opener):
        _, closer, answer = begun.partition(thought.closer)
        if not closer:
            return replace(expected, thinking="begun"), ""
        begun = answer.lstrip()
    plain = prompt.replace(MARK, "")  # a template may trim a message
    return expected, next(filter(plain.endswith, (begun, begun.rstrip())), begun.strip())
