"""How a request chooses its tokens and when it stops."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral, Real
from typing import Any

from kvtide.support.errors import InvalidRequestError
from kvtide.support.keywords import Neutral, passes_over

_INT32_MAX = 2**31 - 1
_INTEGER_RANGES = {
    "n": (1, _INT32_MAX),
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "top_k": (-1, _INT32_MAX),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, _INT32_MAX),
    "prompt_logprobs": (0, _INT32_MAX),
    "thinking_token_budget": (-1, math.inf),
}
_REAL_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (1e-3, 1e3),
}
_OPTIONAL = frozenset({"max_tokens", "seed", "logprobs", "prompt_logprobs", "thinking_token_budget"})
_NEUTRAL: Neutral = {
    **dict.fromkeys(("detokenize", "spaces_between_special_tokens", "output_kind", "stream_interval"), ...),
    **dict.fromkeys(("flat_logprobs", "skip_clone", "watermarking"), ...),
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search", "skip_reading_prefix_cache"), (False,)),
    **dict.fromkeys(("bad_words", "logits_processors"), ([], ())),
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "guided_decoding", "repetition_detection"), ()),
    **dict.fromkeys(("prompt_logprob_token_ids", "prompt_logprob_start"), ()),
    "best_of": (1,),
    "length_penalty": (1, 1.0),
    "extra_args": ({},),
}
_NEUTRAL_IN_A_STRUCTURE: Neutral = {
    **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
    **dict.fromkeys(("whitespace_pattern", "structural_tag"), ()),
    "disable_fallback": ...,
}


@passes_over(_NEUTRAL_IN_A_STRUCTURE)
@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Exactly one of the fields. The names are vLLM's."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        names = [field.name for field in fields(self)]
        given = [name for name in names if getattr(self, name) is not None and getattr(self, name) is not False]
        if len(given) != 1:
            raise _refusal(f"must have exactly one of {', '.join(names)}")
        if not isinstance(self.json, Mapping | str | None):
            raise _refusal("must have a JSON schema as json, such as a pydantic model's model_json_schema()")
        if not isinstance(self.regex, str | None) or not isinstance(self.grammar, str | None):
            raise _refusal(f"must have a string as {given[0]}")
        if self.choice is not None and not _lists_strings(self.choice):
            raise _refusal("must have a non-empty list of strings as choice")


@passes_over(_NEUTRAL)
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The names and meanings are OpenAI's and vLLM's. Logprobs are taken before penalties and temperature."""

    n: int = 1
    max_tokens: int | None = 16  # None runs to the end of the context; 0 only scores the prompt
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 and -1 keep all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one
    prompt_logprobs: int | None = None  # likewise for the prompt's tokens
    logprob_token_ids: Sequence[int] | None = None  # the tokens to report in place of the likeliest
    thinking_token_budget: int | None = None  # after so many tokens, the reasoning is closed; -1 is no limit
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        for kind, plain, ranges in ((Integral, int, _INTEGER_RANGES), (Real, float, _REAL_RANGES)):
            for name, (low, high) in ranges.items():
                if getattr(self, name) is not None or name not in _OPTIONAL:
                    _check_number(name, getattr(self, name), kind, low, high)
                    object.__setattr__(self, name, plain(getattr(self, name)))  # NumPy's integers overflow
        for name in ("logit_bias", "stop", "stop_token_ids"):
            if getattr(self, name) is None:  # vLLM's default
                object.__setattr__(self, name, ())
        # Copied, so that what was checked is what the engine's thread reads.
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        for token, bias in self.logit_bias.items():
            _check_number("logit_bias", token, Integral, 0, _INT32_MAX)
            _check_number("logit_bias", bias, Real, -100, 100)
        for token in self.stop_token_ids:
            _check_number("stop_token_ids", token, Integral, 0, _INT32_MAX)
        if self.logprob_token_ids is not None:
            for token in (tokens := tuple(self.logprob_token_ids)):
                _check_number("logprob_token_ids", token, Integral, 0, _INT32_MAX)
            object.__setattr__(self, "logprob_token_ids", tuple(dict.fromkeys(map(int, tokens))))
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise InvalidRequestError("stop must hold only non-empty strings", "stop")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})", "min_tokens"
            )

    @property
    def num_logprobs(self) -> int | None:
        """How many tokens are reported beside each chosen one, if that is reported at all."""
        return len(self.logprob_token_ids) if self.logprob_token_ids else self.logprobs

    # These are worked out once, however many prompts and samples have these parameters.

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset(self.stop_token_ids)

    @cached_property
    def stop_token_array(self) -> "array[int]":
        return array("i", sorted(self.stop_tokens))

    @cached_property
    def bias_arrays(self) -> "tuple[array[int], array[float]]":
        tokens = sorted(self.logit_bias)
        return array("i", tokens), array("f", map(self.logit_bias.__getitem__, tokens))


def _check_number(name: str, value: float, kind: type, low: float, high: float) -> None:
    is_of_kind = type(value) is int or (isinstance(value, kind) and not isinstance(value, bool))
    if not is_of_kind or not low <= value <= high:
        noun = "an integer" if kind is Integral else "a number"
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InvalidRequestError(f"{name} must be {noun} {bounds}, not {value!r}", name)


def _lists_strings(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(one, str) for one in value)


def _refusal(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"structured_outputs {reason}", "structured_outputs")
