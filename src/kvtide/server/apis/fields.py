"""The fields that all APIs share. Types are checked here, and ranges by `SamplingParams`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, field_validator

from kvtide.kv.table import CacheOptions
from kvtide.runtime.intake import Options
from kvtide.sampling_params import SamplingParams, StructuredOutputsParams
from kvtide.server.apis.history import mend_history
from kvtide.server.http.body import MEDIA, Fields
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError

MAX_SALT_CHARS = 4096

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Schema = dict[str, Any]
Harmless = Mapping[str, tuple[object, ...]]
Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r'^[^"\\\x00-\x1f]+$')]  # of a tool
# JSON has one kind of number, and some clients write 40 as 40.0.
Integer = Annotated[int, BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)]
_BUDGET_NAMES = AliasChoices("thinking_token_budget", "thinking_budget_tokens", "thinking_budget")

# Fields of OpenAI, vLLM and llama.cpp that would change the output, each with the values at which it does not.
_UNSUPPORTED: Harmless = {
    **dict.fromkeys(("functions", "documents", "bad_words", "logits_processors", "lora"), ([],)),
    **dict.fromkeys(("json_schema", "allowed_token_ids", "chat_template", "audio", "web_search_options"), ()),
    **dict.fromkeys(("moderation", "repetition_detection"), ()),
    **dict.fromkeys(("prompt_embeds", "prompt_logprobs", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("suffix", "grammar"), ("",)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), (False,)),
    **dict.fromkeys(("length_penalty", "repeat_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,)),
    "function_call": ("none", "auto"),
    "n_predict": (-1,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


def _refuse_media(kind: object) -> object:
    if isinstance(kind, str) and any(medium in kind for medium in MEDIA):
        raise ValueError(f"is {kind!r:.50}, which is not supported: this server reads only text, and fetches no URL")
    return kind


NoMedia = BeforeValidator(_refuse_media)  # for a part's type


def or_text(parts: object, kind: str = "text") -> BeforeValidator:
    """Has a list of `parts` take a string too, as one part of that kind."""

    def as_parts(given: object) -> object:
        if not isinstance(given, str | list):
            raise ValueError("must be a string or a list of parts")
        return [{"type": kind, "text": given}] if isinstance(given, str) else given

    return BeforeValidator(as_parts, json_schema_input_type=str | list[parts])  # type: ignore[valid-type]


def require(part: Fields, *names: str) -> None:
    """For an object whose type decides which fields it needs."""
    for name in names:
        if name not in part.model_fields_set:
            raise ValueError(f"must have {name}")


class CacheFields(Fields):
    model_config = ConfigDict(extra="forbid")  # a slip here would store what was meant to stay out

    exact: bool = CacheOptions.exact
    store: bool = CacheOptions.store
    retention: str | None = None
    budget: Integer | None = None


class StructureFields(Fields):
    model_config = ConfigDict(extra="forbid")

    schema_: Schema | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class SamplingFields(Fields):
    """A field reaches the engine by having the name of one of `SamplingParams`; the model gives its default."""

    also_unsupported: ClassVar[Harmless] = {}

    model: str | None = None
    stream: bool = False
    priority: Integer = 0
    cache_salt: str = ""
    store: bool = True
    kv_cache: CacheFields = Field(default_factory=CacheFields)
    skip_special_tokens: bool = True
    structured_outputs: StructureFields | None = None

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
    stop: Items[str] = Field(default_factory=list)
    stop_token_ids: Items[Integer] = Field(default_factory=list)
    ignore_eos: bool | None = None
    thinking_token_budget: Integer | None = Field(None, validation_alias=_BUDGET_NAMES)

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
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
        for name, harmless in (*_UNSUPPORTED.items(), *cls.also_unsupported.items(), ("best_of", (1, body.get("n")))):
            if body.get(name) is not None and body[name] not in harmless:
                raise unsupported(name)
        return super().read(body)

    def structures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each field that constrains the reply, with what it says in the terms of `StructuredOutputsParams`."""
        if self.structured_outputs:
            yield "structured_outputs", self.structured_outputs.model_dump(by_alias=True)

    def options(self, service: Service, tenant: str, **own: Any) -> Options:
        """`own` holds the sampling parameters that each route spells in its own way. None is not given."""
        (field, structure), *others = [*self.structures()] or [("", {})]
        if others:
            raise InvalidRequestError(f"{field} and {others[0][0]} exclude each other; set one of them", field)
        with fields_renamed(structured_outputs=field):
            own["structured_outputs"] = StructuredOutputsParams(**structure) if field else None
        if len(self.cache_salt) > MAX_SALT_CHARS:
            raise InvalidRequestError(f"cache_salt is limited to {MAX_SALT_CHARS:,} characters", "cache_salt")
        own = {name: value for name, value in own.items() if value is not None}
        shared = {name: getattr(self, name) for name in _SHARED & self.model_fields_set}
        return Options(
            params=service.runtime.sampling.params(**shared | own),
            priority=self.priority,
            cache_salt=self.cache_salt,
            tenant=tenant,
            kv_cache=CacheOptions(**vars(self.kv_cache)),
            leaves_text=self.store,
            skip_special_tokens=self.skip_special_tokens,
            structure_field=field,
        )


_SHARED = SamplingFields.model_fields.keys() & {field.name for field in fields(SamplingParams)}


class TurnFields(SamplingFields):
    """Of the routes that take a conversation."""

    history_field: ClassVar[str] = "messages"

    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        if isinstance(history := body.get(cls.history_field), list):
            mend_history(history)
        return super().read(body)

    def options(self, service: Service, tenant: str, **own: Any) -> Options:
        return replace(super().options(service, tenant, **own), include_reasoning=self.include_reasoning)

    def variables(self, is_wanted: bool | None = None, effort: str | None = None) -> dict[str, Any]:
        """The template's, given what the API's own fields say of thinking. The most direct field wins."""
        switches = self.enable_thinking, is_wanted, effort and effort != "none"
        switch = next((one for one in switches if one is not None), None)
        said = {"enable_thinking": switch, "reasoning_effort": effort}
        return {name: value for name, value in said.items() if value is not None} | (self.chat_template_kwargs or {})


def unsupported(field: str) -> InvalidRequestError:
    message = f"{field} is not supported, and ignoring it would change the reply; leave it out"
    return InvalidRequestError(message, field, "unsupported_parameter")


@contextmanager
def fields_renamed(**names: str) -> Iterator[None]:
    """Has errors name each field as the request spells it."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field not in names:
            raise
        message, name = str(error), names[error.field]
        if message.startswith(error.field):
            message = name + message.removeprefix(error.field)
        raise InvalidRequestError(message, name, error.code) from error
