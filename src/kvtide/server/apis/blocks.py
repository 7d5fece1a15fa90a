"""What Messages and Responses share: one sample, written as a row of blocks that each open, grow and close."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import orjson

from kvtide.engine.request import Delta, FinishReason
from kvtide.runtime.intake import Turn
from kvtide.server.bridge import Generation
from kvtide.server.http.errors import named_event

Event = dict[str, Any]


@dataclass
class Block:
    index: int
    kind: str  # reasoning, text or call
    name: str = ""  # these two are a call's
    call_id: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockWire(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, turn: Turn) -> None:
        self.id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self.blocks: list[Block] = []
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.has_begun = False
        self._turn = turn
        self._held: Block | None = None
        self._num_calls = 0

    @abstractmethod
    def body(self, generation: Generation) -> dict[str, Any]:
        """The finished reply."""

    @abstractmethod
    def begin(self, generation: Generation) -> Iterable[Event]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> Iterable[Event]: ...

    @abstractmethod
    def close(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def end(self, generation: Generation) -> Iterable[Event]: ...

    @abstractmethod
    def ping(self) -> bytes:
        """An event: agents do not count a comment as a sign of life."""

    def holds_back(self, call: Block) -> bool:
        """Whether the call waits until it is complete, and comes as text unless `can_give` it."""
        return False

    def can_give(self, call: Block) -> bool:
        return True

    def frames(self, events: Iterable[Event]) -> bytes:
        return b"".join(map(named_event, events))

    def whole(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        self._take(deltas[0])
        yield orjson.dumps(self.body(generation))

    def events(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        # The beginning waits for the first token: only then is it known how much of the prompt was cached.
        beginning = [] if self.has_begun else self.begin(generation)
        self.has_begun = True
        yield self.frames([*beginning, *self._take(deltas[0])])

    def closing_events(self, generation: Generation) -> bytes:
        return self.frames([*self.close(self.blocks[-1]), *self.end(generation)])

    def _take(self, delta: Delta) -> list[Event]:
        events: list[Event] = []
        for kind, text in delta.pieces:
            if kind == "arguments" and self._held:
                self._held.parts.append(text)
                continue
            events += self._release()
            if kind != "call":
                events += self._write(kind, text)
                continue
            call = Block(len(self.blocks), kind, text, self._turn.call_id(0, self._num_calls))
            self._num_calls += 1
            if self.holds_back(call):
                self._held = call
            else:
                events += self._add(call)
        if delta.finish_reason:
            events += self._release()
        if delta.finish_reason and not self.blocks:  # clients take a first block for granted
            events += self._add(Block(0, "text"))
        self.finish_reason, self.stop_string = delta.finish_reason, delta.stop_string
        return events

    def _write(self, kind: str, text: str) -> list[Event]:
        goes_on = kind == "arguments" or (self.blocks and self.blocks[-1].kind == kind)
        events = [] if goes_on else self._add(Block(len(self.blocks), kind))
        self.blocks[-1].parts.append(text)
        return [*events, *self.grow(self.blocks[-1], text)]

    def _release(self) -> list[Event]:
        call, self._held = self._held, None
        if not call:
            return []
        return self._add(call) if self.can_give(call) else self._write("text", f"{call.name}({call.text})")

    def _add(self, block: Block) -> list[Event]:
        events = [*self.close(self.blocks[-1])] if self.blocks else []
        self.blocks.append(block)
        return [*events, *self.open(block)]
