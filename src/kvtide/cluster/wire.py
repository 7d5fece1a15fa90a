"""An HTTP exchange as it travels between the gateway and a replica."""

from dataclasses import dataclass
from typing import NamedTuple

Headers = list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    query: bytes
    headers: Headers
    body: bytes
    tenant: str
    is_local: bool
    prompt: str  # a fingerprint; Ray's prefix router looks for an attribute of this name


class Head(NamedTuple):
    status: int
    headers: Headers


class Part(NamedTuple):
    """A piece of a reply. The first has the head."""

    head: Head | None
    body: bytes
    is_last: bool
    receipt: str | None = None  # the replica sends no more until this comes back, once the client has the part


class Answer(NamedTuple):
    """One replica's whole reply."""

    rank: int
    head: Head
    body: bytes
