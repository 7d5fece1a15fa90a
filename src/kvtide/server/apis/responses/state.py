"""What a request takes from stored responses, and what it leaves for the next."""

import re
from dataclasses import dataclass
from typing import Any

import orjson

from kvtide.server.response_store import ResponseStore, StoredResponse
from kvtide.server.service import leave_event_loop
from kvtide.support.errors import InvalidRequestError

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})\d+")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so a reference to it needs no table of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


def why_missing(store: ResponseStore) -> str:
    if not store.max_bytes:
        return "this server stores no responses, as it has replicas or --max-stored-response-bytes 0"
    return "it was made with store false or another API key, was deleted, or was lost to newer ones or a restart"


@dataclass
class State:
    """Of one request."""

    store: ResponseStore
    tenant: str
    previous: StoredResponse | None = None
    _input: bytes | None = None  # if the response is to be stored

    @property
    def will_store(self) -> bool:
        return self._input is not None

    def recall(self, response_id: object) -> list[Any]:
        """The items of a response and of all before it."""
        if not isinstance(response_id, str):
            return []
        leave_event_loop()
        self.previous = self.store.get(self.tenant, response_id)
        if not self.previous:
            raise self._not_found("previous_response_id", response_id, "previous_response_not_found")
        return [item for link in reversed([*self.previous.chain()]) for item in orjson.loads(link.items)]

    def resolve(self, items: list[Any]) -> None:
        """Put each output item in the place of a reference to it."""
        outputs: dict[str, dict[str, Any]] = {}
        for at, item in enumerate(items):
            if not _is_reference(item):
                continue
            leave_event_loop()
            owner = f"resp_{match[1]}" if (match := _ITEM_ID.fullmatch(item["id"])) else ""
            if owner not in outputs and (response := self.store.get(self.tenant, owner)):
                outputs[owner] = {one["id"]: one for one in orjson.loads(response.body or b"{}").get("output", ())}
            if item["id"] not in outputs.get(owner, ()):
                raise self._not_found(f"input[{at}].id", item["id"], "item_not_found")
            items[at] = outputs[owner][item["id"]]

    def keep_input(self, items: list[Any]) -> None:
        if self.store.max_bytes:
            self._input = orjson.dumps(items)

    def save(self, response: dict[str, Any]) -> bool:
        if self._input is None:
            return False
        items = b"[%b]" % b",".join(filter(None, (self._input[1:-1], orjson.dumps(response["output"])[1:-1])))
        body = bytes(memoryview(orjson.dumps(response)))  # a copy: orjson's buffer is larger than its text
        return self.store.put(self.tenant, StoredResponse(response["id"], self.previous, items, body))

    def _not_found(self, field: str, given: str, code: str) -> InvalidRequestError:
        message = f"{field} {given!r:.100} is not found: {why_missing(self.store)}"
        return InvalidRequestError(f"{message}; send the whole conversation in input", field, code)


def _is_reference(item: object) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("id"), str):
        return False
    return item.get("type") in ("item_reference", None) and item.get("role") is None
