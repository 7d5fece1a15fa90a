"""vLLM's `use_tqdm`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from kvtide.engine.request import Request
from kvtide.llm.results import Stream

UseTqdm = bool | Callable[..., Any]


def with_progress(stream: Stream, requests: Sequence[Request], use_tqdm: UseTqdm | None) -> Stream:
    return _counted(stream, sum(request.params.n for request in requests), use_tqdm) if use_tqdm else stream


def _counted(stream: Stream, total: int, use_tqdm: UseTqdm) -> Stream:
    from tqdm.auto import tqdm  # type: ignore[import-untyped]

    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    with closing(stream), closing(make_bar(total=total, desc="Processed prompts")) as bar:
        for update in stream:
            if update.outputs[0].finish_reason:
                bar.update(1)
            yield update
