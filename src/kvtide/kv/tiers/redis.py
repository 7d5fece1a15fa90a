"""A tier in Redis or Valkey: a string for each record, and an index beside them that redis.lua keeps."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import redis

from kvtide.kv.tiers.base import Entry, Item, Key, TierError, TierRefusedError, Usage, delete_all, require_room
from kvtide.kv.tiers.index import IDLE_TENANT_SECONDS, MAX_USES
from kvtide.kv.tiers.naming import NAMESPACE, is_note, key_of, note_name, record_name
from kvtide.kv.tiers.url import TierURL

DEFAULT_SIZE = 2**30
DEFAULT_TIMEOUT = 5
_PREFIX = f"{NAMESPACE}:"
_PUT_RECORDS = 8  # in one transaction, which the server must buffer whole


class RedisTier:
    parallelism = 2
    is_durable = True

    def __init__(self, url: TierURL) -> None:
        self.name, self.codec = url.name, url.codec
        size = url.size(DEFAULT_SIZE)
        self.capacity: int | None = size
        self._password = url.password
        self._pool: Any = redis.ConnectionPool(**_connection_options(url))
        self._client: Any = redis.Redis(connection_pool=self._pool)
        # Sent whole each time: by its hash it could be unknown in mid-transaction, with the records already set.
        self._script = files("kvtide.kv.tiers").joinpath("redis.lua").read_bytes()
        self._script_settings = _PREFIX, size, MAX_USES, IDLE_TENANT_SECONDS

    def ping(self) -> None:
        with self._reporting():
            self._run_index(self._client, "nothing", [])

    def contains(self, keys: Sequence[Key]) -> list[bool]:
        with self._reporting(), self._client.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.exists(_PREFIX + record_name(key))
            return list(map(bool, pipeline.execute()))

    def get(self, keys: Sequence[Key], into: Sequence[memoryview] | None = None) -> list[memoryview | None]:
        with self._reporting():
            records = self._client.mget([_PREFIX + record_name(key) for key in keys])
        return [None if record is None else memoryview(record) for record in records]

    def peek(self, keys: Sequence[Key], num_bytes: int) -> list[bytes | None]:
        with self._reporting(), self._client.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.getrange(_PREFIX + record_name(key), 0, num_bytes - 1)
            return [start or None for start in pipeline.execute()]

    def put(self, items: Sequence[Item]) -> int:
        require_room(self, items)
        num_evicted = 0
        for start in range(0, len(items), _PUT_RECORDS):
            with self._reporting(), self._client.pipeline() as transaction:
                arguments: list[str | int] = []
                for item in items[start : start + _PUT_RECORDS]:
                    name = record_name(item.key)
                    parent = record_name(Key(item.key.tenant, item.parent)) if item.parent else ""
                    transaction.set(_PREFIX + name, b"".join(item.parts))
                    arguments += name, item.size, item.depth, item.uses, parent
                self._run_index(transaction, "admit", arguments)
                num_evicted += transaction.execute()[-1]
        return num_evicted

    def touch(self, keys: Sequence[Key]) -> None:
        with self._reporting():
            self._run_index(self._client, "touch", list(map(record_name, keys)))

    def delete(self, keys: Sequence[Key]) -> None:
        with self._reporting():
            self._run_index(self._client, "remove", list(map(record_name, keys)))

    def entries(self) -> Iterator[Entry]:
        with self._reporting():
            keys = list(filter(None, map(key_of, self._names())))
            with self._client.pipeline(transaction=False) as pipeline:
                for name in map(record_name, keys):
                    pipeline.strlen(_PREFIX + name).hget(_PREFIX + "records", name)
                replies = pipeline.execute()
        for key, size, row in zip(keys, replies[::2], replies[1::2], strict=True):
            yield Entry(key, size, int(row.split()[1]) if row else 1)

    def usage(self) -> Usage:
        with self._reporting(), self._client.pipeline() as transaction:
            num_records, holdings = transaction.hlen(_PREFIX + "records").hvals(_PREFIX + "held").execute()
        return Usage(num_records, sum(map(int, holdings)))

    def read_note(self, name: str) -> bytes | None:
        with self._reporting():
            note: bytes | None = self._client.get(_PREFIX + note_name(name))
        return note

    def write_note(self, name: str, data: bytes) -> None:
        with self._reporting():
            self._client.set(_PREFIX + note_name(name, len(data)), data)

    def clear(self) -> int:
        # Through the index, which stays true for whatever a running server writes meanwhile.
        with self._reporting():
            names = self._names()
            stored = set(filter(None, map(key_of, names)))
            entered = filter(None, (key_of(name.decode()) for name in self._client.hkeys(_PREFIX + "records")))
            delete_all(self, list(stored.union(entered)))
            for name in filter(is_note, names):
                self._client.delete(_PREFIX + name)
        return len(stored)

    def close(self) -> None:
        self._pool.disconnect()

    def _names(self) -> set[str]:
        found = self._client.scan_iter(match=_PREFIX + "*", count=1000)
        return {name.decode(errors="replace").removeprefix(_PREFIX) for name in found}

    def _run_index(self, client: Any, action: str, arguments: Sequence[str | int]) -> None:
        client.eval(self._script, 0, action, *self._script_settings, *arguments)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        # From None: the library's errors quote commands, and so records and passwords.
        try:
            yield
        except redis.AuthenticationError:
            raise TierRefusedError(f"tier {self.name}: the server refused the user name or password") from None
        except (redis.RedisError, OSError) as error:
            reason = str(error).rpartition("caused error: ")[2]
            if self._password:
                reason = reason.replace(self._password, "***")
            if mode := re.search("in (cluster|sentinel) mode", reason):  # also a cluster's answer to SELECT
                reason = f"Redis {mode[1].title()} is not supported; name a single server or a primary"
            is_refusal = mode or re.search("DB index|no permissions|CERTIFICATE_VERIFY", reason)
            raise (TierRefusedError if is_refusal else TierError)(f"tier {self.name}: {reason[:200]}") from None


def _connection_options(url: TierURL) -> dict[str, Any]:
    if not re.fullmatch("[0-9]{0,9}", url.path):
        raise url.error("its path must be a database number, as in redis://HOST:6379/0")
    timeout = url.seconds("timeout", DEFAULT_TIMEOUT)
    options = {
        "host": url.host,
        "port": url.port or 6379,
        "db": int(url.path or 0),
        "username": url.username or None,
        "password": url.password or None,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "socket_read_size": 2**18,  # few calls for a block, and still within the processor's cache
        "protocol": 2,  # which proxies and old servers speak too
        "redis_connect_func": _greet,
    }
    if url.scheme == "rediss":
        authority = url.options.get("ssl_ca_certs")
        if authority and not Path(authority).is_file():
            raise url.error("ssl_ca_certs must name a file of certificates")
        options |= {"connection_class": redis.SSLConnection, "ssl_ca_certs": authority, "ssl_check_hostname": True}
    return options


def _greet(connection: Any) -> None:
    """On every connection, since a server may come up late, or come back as another.

    A cluster spreads keys over its nodes, where no one script or transaction can reach them all.
    """
    connection.on_connect()
    connection.send_command("HELLO", 2)  # unlike INFO, no access list can forbid it
    reply = []
    with suppress(redis.ResponseError):  # a proxy, or a server before version 6
        reply = connection.read_response()
    mode = dict(zip(reply[::2], reply[1::2], strict=True)).get(b"mode")
    if mode in (b"cluster", b"sentinel"):
        raise redis.ResponseError(f"the server is in {mode.decode()} mode")
