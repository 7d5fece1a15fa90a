"""Bounds on what one request may multiply: its prompts, its samples, and what each of those carries."""

from collections.abc import Iterable

from kvtide.engine.request import Request
from kvtide.settings import ServerSettings
from kvtide.support.errors import InvalidRequestError
from kvtide.text.grammar.source import Constraint

MAX_BIASES = 2**21  # every step hands them to the backend
MAX_GRAMMAR_CHARS = 2**24  # each sample follows a copy of its grammar


def within_limits(
    requests: Iterable[Request], settings: ServerSettings, streamed: bool, constraint: Constraint | None = None
) -> list[Request]:
    """Stops at the first prompt that passes a limit. One sample of one prompt is bounded by the context alone."""
    taken: list[Request] = []
    num_samples = num_tokens = num_logprobs = 0
    for request in requests:
        taken.append(request)
        params = request.params
        num_samples += params.n
        num_tokens += params.n * len(request.prompt)
        if params.prompt_logprobs is not None:
            num_logprobs += params.n * len(request.prompt) * (1 + params.prompt_logprobs)
        if params.num_logprobs is not None and not streamed:
            num_logprobs += params.n * (params.max_tokens or 0) * (1 + params.num_logprobs)
        if num_samples == 1:
            continue
        if num_tokens > settings.max_request_tokens:
            raise InvalidRequestError(
                f"the prompts of all samples together have more than {settings.max_request_tokens:,} tokens "
                "(--max-request-tokens); send fewer prompts, or a smaller n",
                "n" if len(taken) == 1 else "prompt",
            )
        if num_logprobs > settings.max_request_logprobs:
            raise too_many_logprobs(settings.max_request_logprobs)
        if num_samples * (len(params.logit_bias) + len(params.stop_tokens) * bool(params.min_tokens)) > MAX_BIASES:
            field = "logit_bias" if len(params.logit_bias) >= len(params.stop_tokens) else "stop_token_ids"
            message = f"{field} has more than {MAX_BIASES:,} entries over all samples; send fewer, or a smaller n"
            raise InvalidRequestError(message, field)
    if constraint and num_samples * sum(len(part or "") for part in constraint[1:4]) > MAX_GRAMMAR_CHARS:
        message = f"{constraint.field} makes more than {MAX_GRAMMAR_CHARS:,} characters of grammar over all samples"
        raise InvalidRequestError(f"{message}; send fewer prompts, or a smaller n", constraint.field.split()[0])
    return taken


def too_many_logprobs(limit: int) -> InvalidRequestError:
    message = f"the reply would hold more than {limit:,} logprobs over all its samples (--max-request-logprobs)"
    return InvalidRequestError(f"{message}; ask for fewer samples, tokens or logprobs, or stream it", "logprobs")
