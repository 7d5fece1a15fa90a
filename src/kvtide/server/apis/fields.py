"""The fields that all APIs share. Types are checked here, and ranges by `SamplingParams`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from kvtide.kv.table import CacheOptions
from kvtide.runtime.intake import Options
from kvtide.sampling_params import SamplingParams, StructuredOutputsParams
from kvtide.server.apis.history import mend_history
from kvtide.server.apis.unsupported import UNSUPPORTED, refuse_unread
from kvtide.server.http.body import MEDIA, Fields
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError

MAX_SALT_CHARS = 4096

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Schema = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r'^[^"\\\x00-\x1f]+$')]  # of a tool
# JSON has one kind of number, and some clients write 40 as 40.0.
Integer = Annotated[int, BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)]
_BUDGET_NAMES = AliasChoices("thinking_token_budget", "thinking_budget_tokens", "thinking_budget")
_LIMIT_NAMES = "max_completion_tokens", "max_tokens", "max_output_tokens"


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
    read_budget: Integer | None = None


class TransferFields(Fields):
    """vLLM's, whose other fields say where blocks lie."""

    do_remote_decode: bool = False
    num_cached_tokens: int | None = Field(default=None, ge=0)  # kvtide's own: those that the prefill server found


class StructureFields(Fields):
    model_config = ConfigDict(extra="forbid")

    schema_: Schema | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral(cls, given: object) -> object:
        """`refuse_unread` has let these pass."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if f"structured_outputs.{name}" not in UNSUPPORTED}


class Thinking(Fields):
    """Anthropic's, which DeepSeek and GLM take in chats."""

    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"] | None = None
    budget_tokens: Integer | None = None
    display: str = "summarized"
    clear_thinking: bool | None = None  # a variable of GLM's templates


class EffortFields(Fields):
    effort: Effort | None = None


class Reasoning(EffortFields):
    """The Responses API's, with what OpenRouter adds."""

    enabled: bool | None = None
    max_tokens: Integer | None = None
    exclude: bool = False


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(EffortFields):
    format: OutputFormat | None = None


class SamplingFields(Fields):
    """A field reaches the engine by having the name of one of `SamplingParams`; the model gives its default."""

    limit_field: ClassVar[str] = "max_tokens"  # it wins over the other APIs' names for it
    passed_over: ClassVar[frozenset[str]] = frozenset()

    model: str | None = None
    stream: bool = False
    priority: Integer = 0
    cache_salt: str = ""
    store: bool = True
    kv_cache: CacheFields = Field(default_factory=CacheFields)
    kv_transfer_params: TransferFields = Field(default_factory=TransferFields)
    skip_special_tokens: bool = True
    structured_outputs: StructureFields | None = None
    guided_json: Schema | str | None = None  # vLLM's earlier names for structured_outputs
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    max_output_tokens: Integer | None = None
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
        refuse_unread(body, cls.model_fields.keys() | cls.passed_over)
        return super().read(body)

    def structures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each field that constrains the reply, with what it says in the terms of `StructuredOutputsParams`."""
        if self.structured_outputs:
            yield "structured_outputs", self.structured_outputs.model_dump(by_alias=True)
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                yield f"guided_{kind}", {kind: value}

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
        limit = next(
            (name for name in (self.limit_field, *_LIMIT_NAMES) if name in self.model_fields_set), "max_tokens"
        )
        role = service.settings.kv_role
        if is_for_prefill := bool(role) and self.kv_transfer_params.do_remote_decode:
            if role == "decode":
                message = "kv_transfer_params.do_remote_decode is for a prefill server, and this has --kv-role decode"
                raise InvalidRequestError(message, "kv_transfer_params")
            own |= {"max_tokens": 1, "min_tokens": 0, "n": 1}  # routers do not know each API's name for the limit
        with fields_renamed(max_tokens=limit):
            params = service.runtime.sampling.params(**shared | {"max_tokens": getattr(self, limit)} | own)
        return Options(
            params=params,
            priority=self.priority,
            cache_salt=self.cache_salt,
            tenant=tenant,
            kv_cache=CacheOptions(**vars(self.kv_cache)),
            leaves_text=self.store,
            is_handed_over=is_for_prefill or role == "prefill",
            max_cached_tokens=self.kv_transfer_params.num_cached_tokens if role else None,
            structure_field=field,
        )


_SHARED = SamplingFields.model_fields.keys() & {field.name for field in fields(SamplingParams)}


class TurnFields(SamplingFields):
    """Of the routes that take a conversation."""

    history_field: ClassVar[str] = "messages"

    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    thinking: Thinking = Field(default_factory=Thinking)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    reasoning_effort: Effort | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        if isinstance(history := body.get(cls.history_field), list):
            mend_history(history)
        return super().read(body)

    @property
    def effort(self) -> Effort | None:
        return self.reasoning_effort or self.reasoning.effort or self.output_config.effort

    def structures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from super().structures()
        if self.output_config.format:
            yield "output_config.format", {"json": self.output_config.format.schema_}

    def options(self, service: Service, tenant: str, **own: Any) -> Options:
        budgets = {
            "thinking.budget_tokens": None if self.thinking.type == "disabled" else self.thinking.budget_tokens,
            "reasoning.max_tokens": self.reasoning.max_tokens,
        }
        field = next((name for name, budget in budgets.items() if budget is not None), "thinking_token_budget")
        with fields_renamed(thinking_token_budget=field):
            options = super().options(service, tenant, thinking_token_budget=budgets.get(field), **own)
        return replace(options, include_reasoning=self.include_reasoning and not self.reasoning.exclude)

    def variables(self, effort: str | None, otherwise: bool | None = None) -> dict[str, Any]:
        """The template's. The most direct field wins. `otherwise` says whether to think if no switch is set."""
        switches = (
            self.enable_thinking,
            self.thinking.type and self.thinking.type != "disabled",
            self.reasoning.enabled,
            None if self.reasoning.max_tokens is None else True,
            otherwise,
            effort and effort != "none",
        )
        switch = next((one for one in switches if one is not None), None)
        said = {"enable_thinking": switch, "reasoning_effort": effort, "clear_thinking": self.thinking.clear_thinking}
        return {name: value for name, value in said.items() if value is not None} | (self.chat_template_kwargs or {})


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
