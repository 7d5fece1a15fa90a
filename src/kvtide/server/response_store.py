"""The responses that `previous_response_id` can continue."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

_OVERHEAD_BYTES = 512  # of a record and its place in the tables


@dataclass(eq=False, slots=True)
class StoredResponse:
    """It holds only what its turn added, so a chain takes no more memory than its text."""

    id: str
    previous: "StoredResponse | None"
    items: bytes  # a JSON list: the input, then the output
    body: bytes  # empty once it is deleted
    num_later: int = 0  # the stored responses that continue it

    @property
    def size(self) -> int:
        return _OVERHEAD_BYTES + len(self.items) + len(self.body)

    def chain(self) -> Iterator["StoredResponse"]:
        """From this one back to the first."""
        link: StoredResponse | None = self
        while link:
            yield link
            link = link.previous


@dataclass
class _Share:
    # In order of eviction. A response comes before the one that it continues, so no chain loses its middle.
    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    size: int = 0

    def drop(self, response: StoredResponse) -> None:
        self.size -= self.responses.pop(response.id).size
        if response.previous:
            response.previous.num_later -= 1


class ResponseStore:
    """Safe to share between threads. When it is full, the tenant that holds the most loses its least recently used."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._shares: defaultdict[str, _Share] = defaultdict(_Share)
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(share.size for share in self._shares.values())

    def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            response = self._shares[tenant].responses.get(response_id)
            return response if response and response.body else None

    def put(self, tenant: str, response: StoredResponse) -> bool:
        """Return whether it is kept. Those before it come back if they left while it was being written."""
        with self._lock:
            share, chain = self._shares[tenant], [*response.chain()]
            if sum(link.size for link in chain) > self.max_bytes:
                return False
            for link in chain:
                if link.id not in share.responses:
                    share.responses[link.id] = link
                    share.size += link.size
                    if link.previous:
                        link.previous.num_later += 1
                share.responses.move_to_end(link.id)
            while self.size > self.max_bytes:
                largest = max(self._shares.values(), key=lambda one: one.size)
                self._drop(largest, next(iter(largest.responses.values())))
            return response.id in share.responses

    def delete(self, tenant: str, response_id: str) -> bool:
        """Its items stay for as long as a later response continues it."""
        with self._lock:
            share = self._shares[tenant]
            if not (response := share.responses.get(response_id)) or not response.body:
                return False
            share.size -= len(response.body)
            response.body = b""
            if not response.num_later:
                self._drop(share, response)
            return True

    def _drop(self, share: _Share, response: StoredResponse) -> None:
        for link in response.chain():
            if link is not response and (link.body or link.num_later):
                break
            share.drop(link)
