"""A reply as a Responses body or stream."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from kvtide.runtime.intake import Turn
from kvtide.server.apis.blocks import Block, BlockWire, Event
from kvtide.server.apis.openai.custom import custom_input
from kvtide.server.apis.responses.fields import ResponsesFields
from kvtide.server.apis.responses.state import State, item_id
from kvtide.server.apis.responses.tools import BUILT_INS
from kvtide.server.bridge import Generation
from kvtide.server.http.errors import Problem
from kvtide.support.errors import InvalidRequestError

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_MAX_ECHO_BYTES = 2**20  # beyond what its prompt accounts for
_ECHOED = {"instructions": None, "max_output_tokens": None, "previous_response_id": None, "tool_choice": "auto"}


class ResponsesWire(BlockWire):
    id_prefix = "resp"

    def __init__(self, turn: Turn, model: str, fields: ResponsesFields, body: dict[str, Any], state: State) -> None:
        super().__init__(turn)
        self._offers = fields.conversation.offers
        self._numbers = itertools.count()
        self._state = state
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
            "temperature": turn.request.params.temperature,
            "top_p": turn.request.params.top_p,
            "store": state.will_store,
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
        """It is stored before the client has it, so the next request finds it however soon that comes."""
        is_cut = self.finish_reason == "length"
        usage = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.output_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
        }
        response = self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._finished_item(block) for block in self.blocks],
            "usage": usage,
        }
        return response | {"store": self._state.save(response)}

    def frames(self, events: Iterable[Event]) -> bytes:
        return super().frames(
            event | {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)} for event in events
        )

    def begin(self, generation: Generation | None = None) -> list[Event]:
        return [{"type": kind, "response": self._head} for kind in ("created", "in_progress")]

    def ping(self) -> bytes:
        events, self.has_begun = self.begin()[self.has_begun :], True
        return self.frames(events)

    def holds_back(self, call: Block) -> bool:
        return self._type(call) in BUILT_INS

    def can_give(self, call: Block) -> bool:
        return BUILT_INS[self._type(call)].read(call.text) is not None

    def open(self, block: Block) -> Iterator[Event]:
        yield {"type": "output_item.added", "output_index": block.index, "item": self._item(block, None, "in_progress")}
        if block.kind != "call":
            yield {"type": "content_part.added", **self._place(block), "part": _part(block, "")}

    def grow(self, block: Block, text: str) -> Iterator[Event]:
        if self._type(block) in ("function", ""):  # a custom tool's text is known only once its JSON is complete
            yield {"type": f"{_EVENTS[block.kind]}.delta", **self._place(block), "delta": text, **_logprobs(block)}

    def close(self, block: Block) -> Iterator[Event]:
        place, item = self._place(block), self._finished_item(block)
        if self._type(block) == "shell":
            for number, command in enumerate(item["action"]["commands"]):
                which = {"output_index": block.index, "command_index": number}
                yield {"type": "shell_call_command.added", **which, "command": ""}
                yield {"type": "shell_call_command.delta", **which, "delta": command}
                yield {"type": "shell_call_command.done", **which, "command": command}
        elif self._type(block) == "custom":
            yield {"type": "custom_tool_call_input.delta", **place, "delta": item["input"]}
            yield {"type": "custom_tool_call_input.done", **place, "input": item["input"]}
        elif item["type"] == "function_call":
            yield {"type": "function_call_arguments.done", **place, "name": item["name"], "arguments": block.text}
        elif block.kind != "call":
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

    def _finished_item(self, block: Block) -> dict[str, Any]:
        is_cut = self.finish_reason == "length" and block is self.blocks[-1] and not self.holds_back(block)
        return self._item(block, block.text, "incomplete" if is_cut else "completed")

    def _item(self, block: Block, text: str | None, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._item_id(block), "status": status}
        if block.kind != "call":
            item["content"] = [] if text is None else [_part(block, text)]
            is_text = block.kind == "text"
            return item | (
                {"type": "message", "role": "assistant"} if is_text else {"type": "reasoning", "summary": []}
            )
        item["call_id"], kind = block.call_id, self._type(block)
        if built_in := BUILT_INS.get(kind):
            # A shell's commands follow in events of their own.
            arguments = {"commands": []} if kind == "shell" and text is None else built_in.read(block.text)
            runner = {"execution": "client"} if kind == "tool_search" else {}
            return item | {"type": f"{kind}_call", built_in.key: arguments, **runner}
        offer = self._offers.get(block.name)
        item |= (
            {"namespace": offer.namespace, "name": offer.name} if offer and offer.namespace else {"name": block.name}
        )
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": custom_input(text or "")}
        return item | {"type": "function_call", "arguments": text or ""}

    def _item_id(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[block.kind], self.id, block.index)

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _type(self, block: Block) -> str:
        """Of the tool that it calls. Empty if it is no call."""
        if block.kind != "call":
            return ""
        return self._offers[block.name].type if block.name in self._offers else "function"


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _logprobs(block: Block) -> dict[str, list[object]]:
    return {"logprobs": []} if block.kind == "text" else {}
