"""Refuses, before it is queued, a request that could never finish or that passes a limit."""

from collections.abc import Collection
from numbers import Integral

from kvtide.engine.config import EngineConfig
from kvtide.engine.request import Request
from kvtide.support.errors import InvalidRequestError


def validate(request: Request, config: EngineConfig, context: int, pool_tokens: int, *, may_drop: bool) -> None:
    """`context` and `pool_tokens` are the longest sequence that the model and the pool allow this request."""
    params = request.params
    _check_length(len(request.prompt), params.max_tokens != 0, context, pool_tokens, may_drop)
    _check_tokens("prompt", request.prompt, config.vocab_size)
    _check_tokens("logit_bias", params.bias_arrays[0][-1:], config.vocab_size)
    _check_tokens("stop_token_ids", params.stop_token_array[-1:], config.vocab_size)
    _check_tokens("logprob_token_ids", params.logprob_token_ids or (), config.vocab_size)
    max_logprobs = min(config.max_logprobs, config.vocab_size)
    for field, value, limit, flag in (
        ("n", params.n, config.max_n, "--max-n"),
        ("logprobs", params.logprobs or 0, max_logprobs, "--max-logprobs"),
        ("prompt_logprobs", params.prompt_logprobs or 0, max_logprobs, "--max-logprobs"),
        ("logprob_token_ids", len(params.logprob_token_ids or ()), max_logprobs, "--max-logprobs"),
        ("stop", len(params.stop), config.max_stop_strings, "--max-stop-strings"),
    ):
        if value > limit:
            raise InvalidRequestError(f"{field} is limited to {limit:,} ({flag}), but has {value:,}", field)
    if not isinstance(request.priority, Integral):
        raise InvalidRequestError(f"priority must be an integer, not {request.priority!r}", "priority")
    if not isinstance(request.cache_salt, str):
        raise InvalidRequestError(f"cache_salt must be a string, not {request.cache_salt!r}", "cache_salt")


def _check_length(length: int, generates: bool, context: int, pool_tokens: int, may_drop: bool) -> None:
    if length == 0:
        raise InvalidRequestError("the prompt is empty; give at least one token", "prompt")
    if length + generates > context:
        raise InvalidRequestError(
            f"This model's maximum context length is {context} tokens. However, the prompt has {length} tokens, "
            "which leaves no room for a reply. Please reduce the length of the prompt.",
            "prompt",
            "context_length_exceeded",
        )
    if length > pool_tokens:
        retention = ", or set --kv-retention and a --kv-budget that the pool holds" * may_drop
        raise InvalidRequestError(
            f"the pool holds {pool_tokens:,} tokens but this prompt has {length:,}; raise --kv-cache-memory-bytes, "
            f"or set --kv-overflow and a large enough --kv-overflow-bytes{retention}",
            "prompt",
            "context_length_exceeded",
        )


def _check_tokens(field: str, tokens: Collection[int], vocab_size: int) -> None:
    for token in tokens:
        if not ((type(token) is int or isinstance(token, Integral)) and 0 <= token < vocab_size):
            raise InvalidRequestError(f"{field} has the token id {token!r}; ids run from 0 to {vocab_size - 1}", field)
