"""Text that the model writes itself, so that the lab's commands need no corpus."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from kvtide.engine.core import Engine
from kvtide.engine.request import Delta, Request
from kvtide.kv.table import CacheOptions
from kvtide.runtime import Runtime
from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import InvalidRequestError

POLL_SECONDS = 0.0005


def run_requests(engine: Engine, requests: Iterable[Request]) -> Iterator[Delta]:
    """Step the engine on this thread until they have ended."""
    for request in requests:
        engine.add(request)
    while engine.has_work:
        for delta in engine.step():
            if delta.error:
                raise delta.error
            yield delta
        if engine.pause:  # it waits for a tier
            time.sleep(POLL_SECONDS)


def as_chat(runtime: Runtime, question: str) -> list[int]:
    """A user's turn; plain text for a model without a chat template."""
    try:
        return runtime.tokenizer.encode_rendered(runtime.tokenizer.render_chat([{"role": "user", "content": question}]))
    except InvalidRequestError:
        return runtime.tokenizer.encode(question + "\n\n")


def write_documents(
    runtime: Runtime, prompts: Sequence[list[int]], length: int, seed: int, advance: Callable[[], None] = lambda: None
) -> list[list[int]]:
    """Continue each prompt to `length` tokens in all. `advance` is called as each one ends."""
    documents: dict[Request, list[int]] = {}
    for index, prompt in enumerate(prompts):
        start = prompt[: length - 1]
        wanted = length - len(start)
        # A small model left to itself ends in loops, which cost nothing to predict; a penalty keeps it moving.
        params = SamplingParams(
            max_tokens=wanted, min_tokens=wanted, min_p=0.02, repetition_penalty=1.03, seed=seed + index
        )
        documents[Request(start, params, kv_cache=CacheOptions(store=False))] = list(start)
    for delta in run_requests(runtime.engine, documents):
        documents[delta.request] += delta.tokens
        if delta.finish_reason:
            advance()
    return list(documents.values())
