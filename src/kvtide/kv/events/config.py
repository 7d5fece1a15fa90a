"""The keys of --kv-events-config, which are vLLM's."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

# vLLM listens on every interface unless told otherwise, but events hold prompts and ask for no key.
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5557"
_MAX_PORT = 65535


def _check_url(url: str) -> str:
    found = re.fullmatch(r"ipc://[^\0]+|tcp://(?:\*|[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", url)
    if not found or not 0 < int(found[1] or 1) <= _MAX_PORT:
        raise ValueError("should be tcp://*:PORT, tcp://HOST:PORT or ipc://PATH")
    return url


_Url = Annotated[str, AfterValidator(_check_url)]


class Address(NamedTuple):
    url: str
    binds: bool  # or else it connects

    @property
    def is_exposed(self) -> bool:
        """Whether other machines can connect to it."""
        return self.binds and not re.match(r"ipc://|tcp://(127\.|\[::1\]|localhost:|lo:)", self.url)


class KVEventsConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] | None = None
    endpoint: _Url | None = None
    replay_endpoint: _Url | None = None
    buffer_steps: int = Field(default=10_000, ge=0, le=10**9)
    hwm: int = Field(default=100_000, ge=0, le=10**9)
    max_queue_size: int = Field(default=100_000, gt=0)
    topic: str = ""

    @classmethod
    def read(cls, given: Mapping[str, object]) -> Self:
        """A fault is a ValueError that reads on from the flag's name."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
        if fault["type"] == "extra_forbidden":
            raise ValueError(f"must set only {', '.join(cls.model_fields)}")
        raise ValueError(f"key {fault['loc'][0]} {re.sub(r'^.*?should', 'must', fault['msg'])}")

    @property
    def is_on(self) -> bool:
        return self.enable_kv_cache_events and self.publisher != "null"

    def addresses(self, rank: int) -> tuple[Address, Address | None]:
        """Of one replica: for its events, and for its replays."""
        url = self.endpoint or DEFAULT_ENDPOINT
        binds = not self.endpoint or "*" in url or "::" in url or url.startswith("ipc://")
        replay = Address(_offset(self.replay_endpoint, rank), True) if self.replay_endpoint else None
        return Address(_offset(url, rank), binds), replay


def _offset(url: str, rank: int) -> str:
    if url.startswith("ipc://"):
        return f"{url}_dp{rank}" if rank else url
    host, _, port = url.rpartition(":")
    if int(port) + rank > _MAX_PORT:
        raise ValueError(f"{url} leaves no port for replica {rank}")
    return f"{host}:{int(port) + rank}"
