"""What a cache-aware router makes of KV events. It knows vLLM's format, and nothing of kvtide's keys."""

import itertools
import socket
from contextlib import closing, contextmanager

import msgpack
import zmq

from kvtide.kv.events.tracker import EventTracker
from kvtide.kv.events.wire import encode

ON = {"enable_kv_cache_events": True}
PATIENCE_MS = 60_000  # only a failing test waits so long


class Index:
    def __init__(self):
        self.prefixes = {}  # by hash: the salt, followed by all tokens up to the block's end
        self.events = []

    def apply(self, payload):
        _, events, _ = msgpack.unpackb(payload)
        self.events += events
        for event in events:
            if event["type"] == "BlockStored":
                self._store(event)
            elif event["type"] == "BlockRemoved":
                for block in event["block_hashes"]:
                    del self.prefixes[block]
            else:
                self.prefixes.clear()
        return events

    def _store(self, event):
        parent, size = event["parent_block_hash"], event["block_size"]
        prefix = self.prefixes[parent] if parent else tuple(event["extra_keys"][0] or [""])
        assert len(event["token_ids"]) == size * len(event["block_hashes"])
        for number, block in enumerate(event["block_hashes"], 1):
            assert block not in self.prefixes
            self.prefixes[block] = (*prefix, *event["token_ids"][: number * size])

    def cached_tokens(self, prompt, salt=""):
        known = set(self.prefixes.values())
        return max(
            itertools.takewhile(lambda end: not end or (salt, *prompt[:end]) in known, range(0, len(prompt), 32))
        )


def follow(engine):
    """An index that gets an engine's events without a socket."""
    index = Index()
    blocks = engine.cache.blocks
    blocks.events = EventTracker(blocks.pool, lambda events: bool(index.apply(encode(0, events, 0))))
    return index


def free_url():
    with closing(socket.create_server(("127.0.0.1", 0))) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def opened(kind):
    with zmq.Context() as context, context.socket(kind) as peer:
        peer.rcvtimeo, peer.linger = PATIENCE_MS, 0
        if kind == zmq.SUB:
            peer.subscribe("")
        yield peer


def replay(url, first, before=()):
    """The topic, number and payload of each batch from `first` on. `before` are messages to send ahead of that."""
    with opened(zmq.DEALER) as dealer:
        dealer.connect(url)
        for message in (*before, [b"", first.to_bytes(8)]):
            dealer.send_multipart(message)
        batches = iter(dealer.recv_multipart, [b"", b"", (-1).to_bytes(8, signed=True), b""])
        return [(topic, int.from_bytes(number), payload) for _, topic, number, payload in batches]
