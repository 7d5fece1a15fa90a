"""A reply as a Messages body or stream."""

from collections.abc import Iterator
from typing import Any

import orjson

from kvtide.runtime.intake import Turn
from kvtide.server.apis.anthropic.content import seal
from kvtide.server.apis.blocks import Block, BlockWire, Event
from kvtide.server.bridge import Generation
from kvtide.server.http.errors import Problem

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients drop a thought that has none


class MessagesWire(BlockWire):
    id_prefix = "msg"

    def __init__(self, turn: Turn, model: str, shows_thoughts: bool) -> None:
        super().__init__(turn)
        self._shows_thoughts = shows_thoughts
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}

    def body(self, generation: Generation) -> dict[str, Any]:
        content = [self._content(block, block.text) for block in self.blocks]
        return {**self._head, "content": content, **self._stop(generation), "usage": _usage(generation)}

    def begin(self, generation: Generation) -> Iterator[Event]:
        message: Event = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(generation),
        }
        yield {"type": "message_start", "message": message}

    def open(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block, "")}

    def grow(self, block: Block, text: str) -> Iterator[Event]:
        kind, key = _DELTAS[block.kind]
        text = text if self._shows_thoughts or block.kind != "reasoning" else ""
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def close(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._signature(block)}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, generation: Generation) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop(generation), "usage": _usage(generation)}
        yield {"type": "message_stop"}

    def ping(self) -> bytes:
        return self.frames([{"type": "ping"}])

    def error_events(self, problem: Problem) -> bytes:
        return problem.last_events("/v1/messages")

    def _stop(self, generation: Generation) -> dict[str, str | None]:
        if self.finish_reason == "length":
            has_reached = generation.output_tokens == self._turn.request.params.max_tokens
            reason = "max_tokens" if has_reached else "model_context_window_exceeded"
        elif self.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self.stop_string}

    def _content(self, block: Block, text: str) -> dict[str, Any]:
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": orjson.Fragment(text or "{}")}
        if block.kind == "reasoning":
            shown = text if self._shows_thoughts else ""
            return {"type": "thinking", "thinking": shown, "signature": text and self._signature(block)}
        return {"type": "text", "text": text}

    def _signature(self, thought: Block) -> str:
        return _SIGNATURE if self._shows_thoughts else seal(thought.text)


def _usage(generation: Generation) -> dict[str, Any]:
    return {
        "input_tokens": generation.prompt_tokens - generation.cached_tokens,
        "cache_read_input_tokens": generation.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation.output_tokens,
        "output_tokens_details": {"thinking_tokens": generation.reasoning_tokens},
    }
