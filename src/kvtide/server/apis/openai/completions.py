"""/v1/completions"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

from pydantic import field_validator

from kvtide.engine.logprobs import TokenLogprobs
from kvtide.engine.request import Delta, Request, TextStream
from kvtide.runtime.intake import Options, naming_prompt
from kvtide.server.apis.fields import Integer
from kvtide.server.apis.openai.fields import ChoicesFields
from kvtide.server.apis.openai.wire import OpenAIWire, finite, token_label
from kvtide.server.limits import within_limits
from kvtide.server.reply import Job
from kvtide.server.service import Service, while_wanted
from kvtide.support.errors import InvalidRequestError
from kvtide.text.tokenizer import Tokenizer

Prompt = str | list[int]


class CompletionFields(ChoicesFields):
    # Clients send these with every request, and without a chat template they change nothing.
    passed_over: ClassVar = frozenset(
        {"chat_template_kwargs", "enable_thinking", "include_reasoning", "thinking", "reasoning", "reasoning_effort"}
    )

    prompt: list[Prompt]
    max_tokens: Integer = 16  # as in vLLM, whatever the model's max_new_tokens
    logprobs: Integer | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="plain", json_schema_input_type=Prompt | list[str] | list[list[int]])
    @classmethod
    def _list_prompts(cls, given: object) -> object:
        if isinstance(given, str) or _is_list_of(int, given):
            return [given]
        if _is_list_of(str, given) or (isinstance(given, list) and all(_is_list_of(int, one) for one in given)):
            return given
        advice = "must be a string, a list of strings, a list of token ids, or a list of such lists"
        if isinstance(given, list):
            is_alike = (type(one) is type(given[0]) and _is_entry(one) for one in given)
            advice += f", but prompt[{next(at for at, fits in enumerate(is_alike) if not fits)}] does not fit"
        raise ValueError(advice)


def translate(service: Service, body: dict[str, Any], tenant: str) -> Job:
    fields = CompletionFields.read(body)
    model = service.model_name(fields.model)
    scored = fields.logprobs if fields.echo else None
    options = fields.options(
        service,
        tenant,
        n=fields.n,
        logprobs=fields.logprobs,
        prompt_logprobs=scored,
        logprob_token_ids=fields.asked_tokens(fields.logprobs is not None),
    )
    tokenizer, config = service.runtime.tokenizer, service.runtime.engine.config
    # Such a batch would not fit an empty queue, so a 429 would have the client retry for ever.
    if len(fields.prompt) > max(1, config.max_waiting_requests // fields.n):
        raise InvalidRequestError(
            f"prompt has {len(fields.prompt):,} entries of {fields.n:,} samples each, but the queue holds "
            f"{config.max_waiting_requests:,} (--max-waiting-requests); send fewer at a time",
            "prompt",
        )
    requests = _requests(service, fields, options)
    prompts = dict(zip(within_limits(requests, service.settings, fields.stream), fields.prompt, strict=True))
    wire = _CompletionWire(fields, model, tokenizer, prompts)
    return Job(list(prompts), wire, fields.stream, service.intake.completion_constraint(options))


def _requests(service: Service, fields: CompletionFields, options: Options) -> Iterator[Request]:
    for index, prompt in enumerate(while_wanted(fields.prompt)):
        with naming_prompt(index, len(fields.prompt)):
            request = service.intake.completion(prompt, options, fields.add_special_tokens)
        yield request


@dataclass(slots=True)
class _Cursor:
    """Follows a text token by token, to say where in it each token begins."""

    stream: TextStream
    offset: int = 0

    def advance(self, tokens: Iterable[int]) -> list[int]:
        starts = []
        for token in tokens:
            starts.append(self.offset)
            self.offset += len(self.stream.push(token, False))
        return starts


class _CompletionWire(OpenAIWire):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, fields: CompletionFields, model: str, tokenizer: Tokenizer, prompts: dict[Request, Prompt]
    ) -> None:
        super().__init__(fields, model)
        self._fields = fields
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._is_plain = not fields.echo and fields.logprobs is None
        self._cursors: dict[int, _Cursor] = {}
        self._offsets: dict[Request, list[int]] = {}  # of the latest prompt, for its other samples

    def choice(self, index: int, delta: Delta) -> dict[str, Any]:
        text, logprobs = (delta.text, None) if self._is_plain else self._with_echo_and_logprobs(index, delta)
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }

    def _with_echo_and_logprobs(self, index: int, delta: Delta) -> tuple[str, dict[str, Iterator[Any]] | None]:
        request, echo = delta.request, ""
        if index not in self._cursors:
            echo = self._prompt_text(request) if self._fields.echo else ""
            self._cursors[index] = self._cursor(request.prompt, self._fields.skip_special_tokens, len(echo))
        if delta.logprobs is None:
            return echo + delta.text, None
        runs = [run for run in (delta.prompt_logprobs, delta.logprobs) if run is not None]
        first = request.prompt[: len(runs) - 1]  # nothing comes before the first token, so it has no logprob
        return echo + delta.text, {
            "tokens": map(self._label, chain(first, (token for run in runs for token, _ in run.chosen()))),
            "token_logprobs": chain([None] * len(first), (finite(value) for run in runs for _, value in run.chosen())),
            "top_logprobs": chain([None] * len(first), map(self._top, chain(*runs))),
            "text_offset": chain(
                self._prompt_offsets(request) if first else (), self._cursors[index].advance(delta.tokens)
            ),
        }

    def _prompt_text(self, request: Request) -> str:
        prompt = self._prompts[request]
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, skip_special_tokens=False)

    def _prompt_offsets(self, request: Request) -> list[int]:
        prompt = self._prompts[request]
        if request not in self._offsets and isinstance(prompt, str):
            self._offsets = {request: self._tokenizer.offsets(prompt, self._fields.add_special_tokens)}
        elif request not in self._offsets:
            self._offsets = {request: self._cursor([], False, 0).advance(request.prompt)}
        return self._offsets[request]

    def _cursor(self, before: list[int], skip_special: bool, offset: int) -> _Cursor:
        new_stream = self._tokenizer.stream_factory(before, (), continues_prompt=True, skip_special_tokens=skip_special)
        return _Cursor(new_stream(), offset)

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            # Two tokens may be spelled alike. The likelier stays: evaluators compare with the maximum.
            top.setdefault(self._label(token), finite(logprob))
        return top

    def _label(self, token: int) -> str:
        return token_label(self._tokenizer.token_bytes(token))


def _is_entry(given: object) -> bool:
    return type(given) in (str, int) or _is_list_of(int, given)


def _is_list_of(kind: type, given: object) -> bool:
    return isinstance(given, list) and set(map(type, given)) <= {kind}
