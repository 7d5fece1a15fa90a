"""A reply as a Responses body or stream."""

import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import orjson

from kvtide.runtime.intake import Turn
from kvtide.server.apis.blocks import Block, BlockWire, Event
from kvtide.server.apis.responses.fields import ResponsesFields
from kvtide.server.bridge import Generation
from kvtide.server.http.errors import Problem
from kvtide.support.errors import InvalidRequestError
from kvtide.text.tokenizer import Tokenizer

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_MAX_ECHO_BYTES = 2**20  # beyond what its prompt accounts for
_ECHOED = {"instructions": None, "max_output_tokens": None, "temperature": 1, "top_p": 1, "tool_choice": "auto"}


class ResponsesWire(BlockWire):
    id_prefix = "resp"

    def __init__(
        self, turn: Turn, model: str, fields: ResponsesFields, body: dict[str, Any], tokenizer: Tokenizer
    ) -> None:
        super().__init__(turn)
        self._functions = {name: (namespace, function) for name, namespace, function in fields.functions()}
        self._numbers = itertools.count()
        self._tokenizer = tokenizer
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **{name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()},
            "tools": body.get("tools") or [],
            "text": body.get("text") or {"format": {"type": "text"}},
            "parallel_tool_calls": fields.parallel_tool_calls,
            "metadata": fields.metadata,
            "store": False,
            "previous_response_id": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        # A stream has it three times, and a client that does not read leaves all of them in memory.
        if len(orjson.dumps(self._head)) > (most := _MAX_ECHO_BYTES + 8 * len(turn.request.prompt)):
            message = f"metadata, tools and the other fields that a response repeats take more than {most:,} bytes"
            raise InvalidRequestError(message, "metadata")

    def body(self, generation: Generation) -> dict[str, Any]:
        is_cut = self.finish_reason == "length"
        usage = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning()},
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
        }
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._finished_item(block) for block in self.blocks],
            "usage": usage,
        }

    def frames(self, events: Iterable[Event]) -> bytes:
        return super().frames(
            event | {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)} for event in events
        )

    def begin(self, generation: Generation | None = None) -> list[Event]:
        return [{"type": kind, "response": self._head} for kind in ("created", "in_progress")]

    def open(self, block: Block) -> Iterator[Event]:
        yield {"type": "output_item.added", "output_index": block.index, "item": self._item(block, None, "in_progress")}
        if block.kind != "call":
            yield {"type": "content_part.added", **self._place(block), "part": _part(block, "")}

    def grow(self, block: Block, text: str) -> Iterator[Event]:
        if not self._is_custom(block):  # whose text is known only once its JSON is complete
            yield {"type": f"{_EVENTS[block.kind]}.delta", **self._place(block), "delta": text, **_logprobs(block)}

    def close(self, block: Block) -> Iterator[Event]:
        place, item = self._place(block), self._finished_item(block)
        if self._is_custom(block):
            yield {"type": "custom_tool_call_input.delta", **place, "delta": item["input"]}
            yield {"type": "custom_tool_call_input.done", **place, "input": item["input"]}
        elif block.kind == "call":
            yield {"type": "function_call_arguments.done", **place, "name": item["name"], "arguments": block.text}
        else:
            yield {"type": f"{_EVENTS[block.kind]}.done", **place, "text": block.text, **_logprobs(block)}
            yield {"type": "content_part.done", **place, "part": _part(block, block.text)}
        yield {"type": "output_item.done", "output_index": block.index, "item": item}

    def end(self, generation: Generation) -> Iterator[Event]:
        response = self.body(generation)
        yield {"type": response["status"], "response": response}

    def error_events(self, problem: Problem) -> bytes:
        error = {"code": "invalid_prompt" if problem.status == 400 else "server_error", "message": problem.message}
        failed = {"type": "failed", "response": self._head | {"status": "failed", "error": error}}
        # Agents act on the first of these two, and the SDK raises on the second.
        return self.frames([*([] if self.has_begun else self.begin()), failed]) + problem.last_events("/v1/responses")

    def _count_reasoning(self) -> int:
        if self.blocks[0].kind != "reasoning":
            return 0
        ending, closer = b"", self._turn.expected.thought.closer.encode()
        for count, token in enumerate(self.tokens, 1):
            ending = ending[-len(closer) :] + self._tokenizer.token_bytes(token)
            if closer in ending:
                return count
        return len(self.tokens)

    def _finished_item(self, block: Block) -> dict[str, Any]:
        is_cut = self.finish_reason == "length" and block is self.blocks[-1]
        return self._item(block, block.text, "incomplete" if is_cut else "completed")

    def _item(self, block: Block, text: str | None, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._item_id(block), "status": status}
        if block.kind != "call":
            item["content"] = [] if text is None else [_part(block, text)]
            is_text = block.kind == "text"
            return item | (
                {"type": "message", "role": "assistant"} if is_text else {"type": "reasoning", "summary": []}
            )
        item |= {"call_id": block.call_id, "name": block.name}
        namespace, function = self._functions.get(block.name, ("", None))
        if namespace and function:
            item |= {"namespace": namespace, "name": function.name}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": _text_argument(text or "")}
        return item | {"type": "function_call", "arguments": text or ""}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix('resp_')}{block.index}"

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._functions and self._functions[block.name][1].type == "custom"


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _logprobs(block: Block) -> dict[str, list[object]]:
    return {"logprobs": []} if block.kind == "text" else {}


def _text_argument(arguments: str) -> str:
    with suppress(ValueError, KeyError):
        if isinstance(text := orjson.loads(arguments)["input"], str):
            return text
    return arguments
