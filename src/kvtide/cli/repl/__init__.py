"""The conversation of `kvtide chat`. Replies go to standard output, and all else to standard error."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress

from rich.console import Console

from kvtide.cli.repl.models import LocalModel, Message, RemoteModel, Usage
from kvtide.support.errors import InvalidRequestError, OverloadedError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not steer the terminal


def converse(model: LocalModel | RemoteModel, system_prompt: str) -> None:
    notes = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, style="dim")
    notes.print(f"{_plain(model.name)}. /clear starts over, Ctrl-C stops a reply, and /exit or Ctrl-D ends.")
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    messages = list(opening)
    for line in _questions():
        if line == "/clear":
            messages = list(opening)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _show_reply(model, asked, notes)}]
        except (InvalidRequestError, OverloadedError) as error:
            if not sys.stdin.isatty():
                raise
            notes.print(f"{_plain(str(error))} (/clear starts over)", style="red")


def _questions() -> Iterator[str]:
    if is_typed := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` line editing and a history)
    with suppress(EOFError):
        while (line := input("\n> " if is_typed else "").lstrip("\ufeff").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _show_reply(model: LocalModel | RemoteModel, messages: list[Message], notes: Console) -> str:
    usage, texts = Usage(), []
    start, first = time.perf_counter(), None
    try:
        with closing(model.reply(messages, usage)) as pieces:
            for reasoning, text in pieces:
                first = first or time.perf_counter()
                if reasoning:
                    notes.print(_plain(reasoning), end="\n" if text else "")
                texts.append(text)
                # As bytes: the locale's encoding may lack what the model writes.
                sys.stdout.buffer.write(_plain(text).encode())
                sys.stdout.buffer.flush()
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    end = time.perf_counter()
    print(flush=True)
    notes.print(_describe(usage, first - start, end - first) if first and usage.prompt_tokens else "[stopped]")
    return "".join(texts)


def _describe(usage: Usage, wait: float, duration: float) -> str:
    speed = f" at {(usage.output_tokens - 1) / duration:.1f} tokens/s" if usage.output_tokens > 1 else ""
    return (
        f"[{usage.cached_tokens:,} of {usage.prompt_tokens:,} prompt tokens cached; first token after {wait:.2f} s; "
        f"{usage.output_tokens:,} written{speed}]"
    )


def _plain(text: str) -> str:
    return _CONTROLS.sub("", text)
