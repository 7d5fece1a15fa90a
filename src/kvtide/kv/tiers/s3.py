"""A tier in an S3 bucket: an object for each record, kept until it has gone unused for a time to live."""

import logging
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError

from kvtide.kv.tiers.base import Entry, Item, Key, TierError, TierRefusedError, Usage
from kvtide.kv.tiers.naming import is_note, key_of, note_name, record_name
from kvtide.kv.tiers.s3_client import connect
from kvtide.kv.tiers.url import TierURL

if TYPE_CHECKING:
    from obstore import ObjectMeta

DEFAULT_TTL = 7 * 86400
_READERS = 16
_WRITERS = 4
_USAGE_SECONDS = 60
_USAGE_TIME_SHARE = 0.01  # the longer a listing takes, the rarer it is
_MAX_SWEEP_SECONDS = 3600
_MAX_KNOWN_AGES = 2**16

logger = logging.getLogger(__name__)

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class S3Tier:
    """An object's age is its time since it was written, so a use writes it again once half its life has passed."""

    capacity: int | None = None
    parallelism = 4
    is_durable = True

    def __init__(self, url: TierURL) -> None:
        self.name, self.codec = url.name, url.codec
        self._ttl = url.seconds("ttl", DEFAULT_TTL)
        self._store = connect(url)
        # Apart, so that a load never queues behind writes.
        self._readers = ThreadPoolExecutor(_READERS, "kvtide-s3-read")
        self._writers = ThreadPoolExecutor(_WRITERS, "kvtide-s3-write")
        self._lock = threading.Lock()
        self._written_at: OrderedDict[Key, float] = OrderedDict()  # spares `touch` a request for each key
        self._usage = Usage(0, 0)
        self._usage_expires = self._next_sweep = 0.0
        self._is_closed = self._has_deleted = False

    def ping(self) -> None:
        with self._reporting():
            # A listing, since to other requests a missing bucket looks like a missing object.
            self._store.list_with_delimiter("ping")

    def contains(self, keys: Sequence[Key]) -> list[bool]:
        return self._each(self._readers, self._contains, keys)

    def get(self, keys: Sequence[Key], into: Sequence[memoryview] | None = None) -> list[memoryview | None]:
        return self._each(self._readers, self._get, keys)

    def peek(self, keys: Sequence[Key], num_bytes: int) -> list[bytes | None]:
        return self._each(self._readers, lambda key: self._peek(key, num_bytes), keys)

    def put(self, items: Sequence[Item]) -> int:
        self._each(self._writers, self._put, items)
        with self._reporting(), self._lock:
            if time.time() >= self._next_sweep:
                self._next_sweep = time.time() + min(self._ttl / 4, _MAX_SWEEP_SECONDS)
                self._writers.submit(self._sweep)
        return 0

    def touch(self, keys: Sequence[Key]) -> None:
        self._each(self._writers, self._renew, [key for key in keys if not self._is_young(key)])

    def delete(self, keys: Sequence[Key]) -> None:
        self._delete(list(map(record_name, keys)))

    def entries(self) -> Iterator[Entry]:
        for meta in self._list():
            if key := key_of(meta["path"]):
                yield Entry(key, meta["size"], 1)

    def usage(self) -> Usage:
        if (start := time.time()) >= self._usage_expires or self._has_deleted:
            self._usage_expires, self._has_deleted = 0, False  # first, since the listing may fail or miss a deletion
            num_records = num_bytes = 0
            for entry in self.entries():
                num_records, num_bytes = num_records + 1, num_bytes + entry.size
            self._usage = Usage(num_records, num_bytes)
            self._usage_expires = start + max(_USAGE_SECONDS, (time.time() - start) / _USAGE_TIME_SHARE)
        return self._usage

    def read_note(self, name: str) -> bytes | None:
        path = note_name(name)
        with self._reporting(), suppress(FileNotFoundError):
            return self._store.get(path).bytes().to_bytes()
        return None

    def write_note(self, name: str, data: bytes) -> None:
        path = note_name(name, len(data))
        with self._reporting():
            self._store.put(path, data)

    def clear(self) -> int:
        names = [meta["path"] for meta in self._list()]
        records = list(filter(key_of, names))
        self._delete([*records, *filter(is_note, names)])
        return len(records)

    def close(self) -> None:
        self._is_closed = True
        self._readers.shutdown(cancel_futures=True)
        self._writers.shutdown(cancel_futures=True)

    def _each(
        self, threads: ThreadPoolExecutor, request: Callable[[Argument], Result], arguments: Iterable[Argument]
    ) -> list[Result]:
        with self._reporting():
            futures = [threads.submit(request, argument) for argument in arguments]
            try:
                return [future.result() for future in futures]
            finally:
                # After a failure, start no more requests, and let none outlive the caller's buffers.
                wait([future for future in futures if not future.cancel()])

    def _contains(self, key: Key) -> bool:
        with suppress(FileNotFoundError):
            return self._is_live(key, self._store.head(record_name(key)))
        return False

    def _get(self, key: Key) -> memoryview | None:
        with suppress(FileNotFoundError):
            response = self._store.get(record_name(key))
            if self._is_live(key, response.meta):
                return memoryview(response.bytes())
        return None

    def _peek(self, key: Key, num_bytes: int) -> bytes | None:
        # Also of an expired object, which takes room until it is swept.
        with suppress(FileNotFoundError):
            return self._store.get_range(record_name(key), start=0, length=num_bytes).to_bytes()
        return None

    def _put(self, item: Item) -> None:
        self._store.put(record_name(item.key), b"".join(item.parts), use_multipart=False)
        self._remember(item.key, time.time())
        with self._lock:  # an estimate until the next listing
            self._usage = Usage(self._usage.num_records + 1, self._usage.num_bytes + item.size)

    def _renew(self, key: Key) -> None:
        # S3 refuses to copy an object onto itself unchanged.
        if self._contains(key) and not self._is_young(key) and (record := self._get(key)):
            self._store.put(record_name(key), record, use_multipart=False)
            self._remember(key, time.time())

    def _is_live(self, key: Key, meta: "ObjectMeta") -> bool:
        self._remember(key, meta["last_modified"].timestamp())
        return not self._has_expired(meta)

    def _has_expired(self, meta: "ObjectMeta") -> bool:
        return meta["last_modified"].timestamp() < time.time() - self._ttl

    def _is_young(self, key: Key) -> bool:
        return self._written_at.get(key, 0) > time.time() - self._ttl / 2

    def _remember(self, key: Key, written_at: float) -> None:
        with self._lock:
            self._written_at[key] = written_at
            if len(self._written_at) > _MAX_KNOWN_AGES:
                self._written_at.popitem(last=False)

    def _sweep(self) -> None:
        try:
            self._delete([meta["path"] for meta in self._list() if key_of(meta["path"]) and self._has_expired(meta)])
        except TierError as error:
            logger.warning("%s; expired blocks stay until the next sweep", error)

    def _list(self) -> Iterator["ObjectMeta"]:
        with self._reporting():
            for page in self._store.list(chunk_size=1000):
                if self._is_closed:
                    return
                yield from page

    def _delete(self, names: list[str]) -> None:
        if names:
            with self._reporting():
                self._store.delete(names)
            self._has_deleted = True

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        # Never the library's own words: they quote the server's reply, which may echo a key or a session token.
        try:
            yield
        except (BaseError, OSError, RuntimeError) as error:  # the last, from threads at the interpreter's exit
            text = str(error)
            code = re.search(r"<Code>(\w{1,64})</Code>|status code: (\d{3})(?!.*<Code>)", text, re.DOTALL)
            if code:
                reason = f"the server answered {code[1] or code[2]}"
            else:
                reason = "it timed out" if re.search("timed ?out", text, re.IGNORECASE) else "the request failed"
            if isinstance(error, PermissionDeniedError | UnauthenticatedError) or re.search(
                r"status code: (301|40[0134])|incorrectly configured region|InvalidCertificate", text
            ):
                advice = "check the endpoint, region, bucket and credentials"
                raise TierRefusedError(f"tier {self.name}: {reason}; {advice}") from None
            raise TierError(f"tier {self.name}: {reason}") from None
