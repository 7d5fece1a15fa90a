"""The requests that run and those that ended lately, and the log line of each."""

import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import chain, islice
from json import dumps
from typing import Any, Literal, NamedTuple, get_args

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from kvtide.engine.request import Request
from kvtide.server.http.errors import describe
from kvtide.server.trends import Trends
from kvtide.support.errors import InvalidRequestError, OverloadedError
from kvtide.telemetry.prompt_history import Cause

Outcome = Literal["finished", "cancelled", "invalid", "refused", "failed"]  # refused: the queue was full
Record = dict[str, Any]  # as the JSON log has it; never a prompt or a reply

Filter = Literal[Cause, "hit", "error"]

NUM_RECENT = 1000  # for each tenant
_MAX_ID_CHARS = 200
_REASONS = {
    "context_length_exceeded": "the prompt is too long",
    "model_not_found": "no such model",
    "unsupported_parameter": "an unsupported field",
    "request_too_large": "the body is too large",
    "rate_limit_exceeded": "the queue is full",
    "insufficient_storage": "the overflow is full",
    "kv_out_of_range": "keys or values out of range",
    "service_unavailable": "the server stopped",
}
_PHASES = ("queue", "load", "prefill", "decode")


class Row(NamedTuple):
    record: Record
    public_miss: Cause | None

    def shown(self, is_local: bool) -> Record:
        """Whether a prompt is an edit of another client's is for the operator alone to know."""
        return self.record if is_local else self.record | {"miss": self.public_miss}


class Entry:
    """One HTTP request, which may hold several prompts."""

    def __init__(self, reply_id: str | None, requests: Sequence[Request], scope: Scope) -> None:
        self.tenant: str = scope["state"]["tenant"]
        self.error: BaseException | None = None  # for whoever catches one before it reaches the journal
        self.requests = requests
        client_id = Headers(scope=scope).get("x-request-id", "")[:_MAX_ID_CHARS]
        self._names = {"id": reply_id, "client_id": client_id or None, "route": scope["path"]}
        self._arrived_at = time.time() - (time.monotonic() - requests[0].arrival_time if requests else 0)

    @property
    def outcome(self) -> Outcome:
        if isinstance(self.error, InvalidRequestError):
            return "invalid"
        if isinstance(self.error, OverloadedError):
            return "refused"
        if isinstance(self.error, Exception) and not isinstance(self.error, ClientDisconnect):
            return "failed"
        return (
            "finished" if self.requests and all(request.trace.finished_at for request in self.requests) else "cancelled"
        )

    def describe(self, outcome: Outcome | Literal["running"]) -> Row:
        """Tokens are summed over its prompts. The times are those of the one that ends last."""
        now, traces = time.monotonic(), [request.trace for request in self.requests]
        levels = sorted({level for trace in traces for level in trace.tier_tokens})
        last = max(self.requests, key=lambda request: request.trace.finished_at or now, default=None)
        # Only the status and the code: a message may quote the body.
        problem = describe(self.error) if isinstance(self.error, Exception) and outcome != "cancelled" else None
        record = {
            "time": datetime.fromtimestamp(self._arrived_at, UTC).isoformat(timespec="milliseconds"),
            **self._names,
            "outcome": outcome,
            "status": problem and problem.status,
            "error": problem and problem.code,
            "reason": problem
            and _REASONS.get(problem.code or "", "a bad field" if problem.status < 500 else "see the log"),
            "prompt_tokens": sum(len(request.prompt) for request in self.requests),
            "pool_tokens": sum(trace.pool_tokens for trace in traces),
            "tier_tokens": {str(level): sum(trace.tier_tokens.get(level, 0) for trace in traces) for level in levels},
            "output_tokens": sum(trace.output_tokens for trace in traces),
            "miss": next((trace.miss for trace in traces if trace.miss), None),
            "preemptions": sum(trace.preemptions for trace in traces),
            "seconds": _split_time(last, now) if last else dict.fromkeys(_PHASES, 0.0),
        }
        return Row(record, next((trace.public_miss for trace in traces if trace.public_miss), None))

    def diagnose(self) -> Record:
        """To the token, and so only for the log. A next turn is no miss, even if the first did not fill a block."""
        for trace in (request.trace for request in self.requests):
            if (
                (comparison := trace.comparison)
                and trace.miss
                and not (trace.miss == "never_seen" and comparison.is_sequel)
            ):
                return {"miss": trace.miss, "changed_at": comparison.num_seen if trace.miss == "changed" else None}
        return {"miss": None, "changed_at": None}


class Journal:
    """For the event loop."""

    def __init__(self, log_format: Literal["text", "json", "off"]) -> None:
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self._format = {"text": _as_text, "json": dumps, "off": None}[log_format]
        self._running: defaultdict[str, dict[Entry, None]] = defaultdict(dict)
        self._ended: defaultdict[str, deque[Row]] = defaultdict(lambda: deque(maxlen=NUM_RECENT))
        self._trends: defaultdict[str, Trends] = defaultdict(Trends)

    @contextmanager
    def follow(self, reply_id: str, requests: Sequence[Request], scope: Scope) -> Iterator[Entry]:
        entry = Entry(reply_id, requests, scope)
        self._running[entry.tenant][entry] = None
        try:
            yield entry
        except BaseException as error:
            entry.error = error
            raise
        finally:
            del self._running[entry.tenant][entry]
            self._end(entry)

    def refuse(self, scope: Scope, error: Exception) -> None:
        """Note a request that never had a prompt."""
        entry = Entry(None, (), scope)
        entry.error = error
        self._end(entry)

    def recent(self, tenant: str, count: int, wanted: Filter | None, is_local: bool) -> list[Record]:
        """A tenant's oldest running requests, and then those that have ended, the latest first."""
        running = [entry.describe("running") for entry in islice(self._running[tenant], count // 3)]
        records = (row.shown(is_local) for row in chain(reversed(running), self._ended[tenant]))
        return [*islice((record for record in records if wanted in (None, _kind(record))), count)]

    def trends(self, tenant: str) -> dict[str, object]:
        running = (request for entry in self._running[tenant] for request in entry.requests)
        return self._trends[tenant].read(running, time.monotonic())

    def _end(self, entry: Entry) -> None:
        outcome = entry.outcome
        row = entry.describe(outcome)
        entry.error = None  # its traceback refers to the entry
        self.outcomes[outcome] += 1
        self._ended[entry.tenant].appendleft(row)
        self._trends[entry.tenant].add(entry.requests, time.monotonic())
        if self._format:
            with suppress(OSError, ValueError):  # a log that nobody reads any more must not fail requests
                sys.stderr.write(self._format(row.record | entry.diagnose()) + "\n")


def _kind(record: Record) -> str | None:
    if record["status"]:
        return "error"
    return record["miss"] or ("hit" if record["pool_tokens"] or record["tier_tokens"] else None)


def _split_time(request: Request, now: float) -> dict[str, float]:
    trace = request.trace
    end = trace.finished_at or now
    started, first_token = trace.started_at or end, trace.first_token_at or end
    queue = started - request.arrival_time - (trace.early_load_seconds if trace.started_at else trace.load_seconds)
    prefill = first_token - request.arrival_time - queue - trace.load_seconds
    parts = zip(_PHASES, (queue, trace.load_seconds, prefill, end - first_token), strict=True)
    return {name: round(max(0.0, seconds), 4) for name, seconds in parts}


def _as_text(record: Record) -> str:
    pairs = {
        "status": record["status"],
        "error": record["error"],
        "prompt": record["prompt_tokens"],
        "pool": record["pool_tokens"],
        **{f"tier{level}": count for level, count in record["tier_tokens"].items()},
        "miss": record["miss"],
        "changed_at": record["changed_at"],
        "output": record["output_tokens"],
        "preemptions": record["preemptions"] or None,
        **{name: f"{1000 * seconds:.0f}ms" for name, seconds in record["seconds"].items()},
        "client_id": record["client_id"] and dumps(record["client_id"]),  # quoted and in ASCII: a client wrote it
    }
    fields = (f"{name}={value}" for name, value in pairs.items() if value is not None)
    return " ".join((record["time"], record["id"] or "-", record["route"], record["outcome"], *fields))
