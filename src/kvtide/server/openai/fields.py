"""The fields that completions and chats share. Types are checked here, and ranges by `SamplingParams`."""

from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, FailFast, Field, field_validator

from kvtide.engine.params import SamplingParams
from kvtide.engine.request import Request
from kvtide.errors import InvalidRequestError
from kvtide.kv.table import CacheOptions
from kvtide.server.body import Fields
from kvtide.server.service import Service

# JSON has one kind of number, and some clients write 40 as 40.0.
Integer = Annotated[int, BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)]

# Fields of OpenAI, vLLM and llama.cpp that would change the output, each with the values at which it does not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tools", "functions", "documents", "bad_words", "logits_processors", "lora"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("json_schema", "allowed_token_ids", "chat_template", "audio", "web_search_options"), ()),
    **dict.fromkeys(("prompt_embeds", "prompt_logprobs", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("suffix", "grammar"), ("",)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("length_penalty", "repeat_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,)),
    "n_predict": (-1,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class CacheFields(Fields):
    model_config = ConfigDict(extra="forbid")  # a slip here would store what was meant to stay out

    exact: bool = CacheOptions.exact
    store: bool = CacheOptions.store


class SamplingFields(Fields):
    """A field reaches the engine by having the name of one of `SamplingParams`, whose default it then has."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    priority: Integer = 0
    cache_salt: str = ""
    kv_cache: CacheFields = Field(default_factory=CacheFields)
    skip_special_tokens: bool = True

    n: Integer = 1
    min_tokens: Integer | None = None
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: Integer | None = None
    stop: Annotated[list[str], FailFast()] = Field(default_factory=list)
    stop_token_ids: Annotated[list[Integer], FailFast()] = Field(default_factory=list)
    ignore_eos: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_one_stop(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_token_ids(cls, given: object) -> object:
        if isinstance(given, dict) and all(
            key.isdecimal() and len(key) <= 10 and type(bias) in (int, float) for key, bias in given.items()
        ):
            return {int(key): bias for key, bias in given.items()}
        raise ValueError('must map token ids to numbers, as in {"42": -100}')

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        for name, harmless in (*_UNSUPPORTED.items(), ("best_of", (1, body.get("n")))):
            if body.get(name) is not None and body[name] not in harmless:
                raise unsupported(name)
        return super().read(body)

    def sampling_params(self, **own: Any) -> SamplingParams:
        """`own` holds those that each route spells in its own way."""
        shared = SamplingFields.model_fields.keys() & {field.name for field in fields(SamplingParams)}
        return SamplingParams(**{name: getattr(self, name) for name in shared & self.model_fields_set}, **own)

    def engine_request(
        self, service: Service, prompt: list[int], params: SamplingParams, tenant: str, *, continues_prompt: bool
    ) -> Request:
        options = CacheOptions(exact=self.kv_cache.exact, store=self.kv_cache.store)
        request = Request(prompt, params, self.priority, self.cache_salt, tenant, kv_cache=options)
        service.runtime.engine.validate(request)
        request.new_text_stream = service.runtime.tokenizer.stream_factory(
            prompt, params.stop, continues_prompt=continues_prompt, skip_special_tokens=self.skip_special_tokens
        )
        return request


def unsupported(field: str) -> InvalidRequestError:
    message = f"{field} is not supported, and ignoring it would change the reply; leave it out"
    return InvalidRequestError(message, field, "unsupported_parameter")
