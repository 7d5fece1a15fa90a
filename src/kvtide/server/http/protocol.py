"""uvicorn's HTTP protocol, with bounds on a request's head, which it would collect without end.

It also declines an offer to change protocols, such as the h2c that Java's client adds to every request.
"""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 2**10
HEAD_SECONDS = 120.0


class BoundedProtocol(HttpToolsProtocol):
    _deadline: asyncio.TimerHandle | None = None  # set while a head is awaited
    _head_bytes = 0
    _plain_head = b""  # of a request that offers an upgrade, without the offer

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]  # as uvicorn's is
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        deadline = self._deadline
        super().data_received(b"")  # stops the idle timer
        try:
            self._parse(memoryview(data))
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        if deadline and deadline is self._deadline:  # all of this data belongs to one unfinished head
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"the request's headers are larger than {MAX_HEAD_BYTES // 2**10} KiB")

    def _parse(self, data: memoryview) -> None:
        """The parser takes all that follows an offer for the new protocol, even the body. So it reads the head anew."""
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                if not self._plain_head:  # CONNECT
                    return
                head, self._plain_head, data = self._plain_head, b"", data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.feed_data(head)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_head()

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        if self.parser.should_upgrade() and b"upgrade" in dict(self.headers):
            kept = [b"%s: %s\r\n" % (name, value) for name, value in self.headers if name != b"upgrade"]
            start = b"%s %s HTTP/%s\r\n" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            self._plain_head = b"".join([start, *kept, b"\r\n"])
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()

    def _await_head(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline, self._head_bytes = None, 0
