"""Bounds on what arrives before any route reads it, and which pages may call."""

import json
import socket
from contextlib import closing, suppress

import pytest

from kvtide.server.http import body, protocol
from kvtide.settings import ServerSettings
from kvtide.support.errors import InvalidRequestError, KvtideError
from tests.server.harness import COMPLETIONS, PATIENCE, serving

ERASE = "/reset_prefix_cache?reset_external=true"


def read_to_the_end(sock):
    data = b""
    with suppress(ConnectionResetError):
        while part := sock.recv(65536):
            data += part
    return data


def test_endless_headers_are_refused(shared_server):
    with socket.create_connection(shared_server.address, PATIENCE) as sock:
        sock.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(protocol.MAX_HEAD_BYTES + 1, b"a"))
        assert b"headers are larger than 64 KiB" in read_to_the_end(sock)


def test_large_bodies_on_one_connection_never_count_as_headers(shared_server):
    request = json.dumps({"prompt": "a", "max_tokens": 1, "user": "u" * 300_000})
    with closing(shared_server.send("/health")) as connection:
        for _ in range(3):
            connection.getresponse().read()
            connection.request("POST", COMPLETIONS, request)
        assert connection.getresponse().status == 200


@pytest.mark.parametrize("sent", [b"", b"GET /hea"])
def test_a_connection_that_never_finishes_its_head_is_closed(shared_server, monkeypatch, sent):
    monkeypatch.setattr(protocol, "HEAD_SECONDS", 0.05)
    with socket.create_connection(shared_server.address, PATIENCE) as sock:
        sock.sendall(sent)
        assert read_to_the_end(sock) == b""


def test_a_body_that_stalls_gets_408(shared_server, monkeypatch):
    monkeypatch.setattr(body, "BODY_SECONDS", 0.05)
    with socket.create_connection(shared_server.address, PATIENCE) as sock:
        sock.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        reply = read_to_the_end(sock)
    assert reply.startswith(b"HTTP/1.1 408")
    assert b"the request body stalled" in reply


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 2**18])
def test_values_are_counted_outside_strings_only(monkeypatch, slice_bytes):
    monkeypatch.setattr(body, "_SLICE_BYTES", slice_bytes)
    fits = {"a": [1, 2, 3], "b": '\\", [{' * 50}
    assert body.parse_object(json.dumps(fits).encode(), 64, 5) == fits
    with pytest.raises(InvalidRequestError, match=r"more than 5 values \(--max-json-values\)"):
        body.parse_object(json.dumps(fits | {"c": 0}).encode(), 64, 5)


@pytest.mark.parametrize("cookies", [None, "true"])
def test_only_allowed_origins_may_call_and_their_preflight_needs_no_key(tiny_model, shared_server, cookies):
    def preflight(server, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        with closing(server.send("/health")) as connection:
            connection.getresponse().read()
            connection.request("OPTIONS", COMPLETIONS, headers={"Origin": origin} | asked)
            return connection.getresponse().getheader("Access-Control-Allow-Origin")

    page = "https://chat.example.com"
    assert preflight(shared_server, page) is None
    with serving(tiny_model, api_key="k", allowed_origins=page, allow_credentials=bool(cookies)) as server:
        assert (preflight(server, page), preflight(server, "https://other.example.com")) == (page, None)
        refused = server.fetch("/v1/models", headers={"Origin": page})
        assert (refused.status, refused.getheader("Access-Control-Allow-Origin")) == (401, page)
        assert refused.getheader("Access-Control-Allow-Credentials") == cookies


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Origin": "https://evil.example"}, "--allowed-origins"),
        ({"Origin": "null"}, "--allowed-origins"),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, "--allowed-origins"),
        ({"Host": "evil.example:8000", "Origin": "http://evil.example:8000"}, "--allowed-hosts"),
        ({"Host": "localhost.evil.example"}, "--allowed-hosts"),
        ({"Host": "127.0.0.1.evil.example"}, "--allowed-hosts"),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, None),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, None),
        *(
            ({"Host": host}, None)
            for host in ("[::1]:80", "10.0.0.1", "LOCALHOST.", "a.localhost", "host.docker.internal")
        ),
        ({"Host": socket.gethostname()}, None),
    ],
)
@pytest.mark.parametrize("path", [COMPLETIONS, ERASE])
def test_a_strangers_page_cannot_drive_the_server(shared_server, path, headers, flag):
    response = shared_server.fetch(path, {"prompt": "a", "max_tokens": 1}, headers | {"Content-Type": "text/plain"})
    assert response.status == (403 if flag else 200)
    assert flag is None or flag in response.data.decode()


@pytest.mark.parametrize(
    "settings", [{"allowed_hosts": ["LLM.example.com:443"]}, {"api_key": "k"}, {"host": "0.0.0.0"}]
)
def test_another_host_is_answered_if_it_is_listed_or_there_is_no_harm(tiny_model, settings):
    with serving(tiny_model, **settings) as server:
        assert server.fetch("/health", headers={"Host": "llm.example.com"}).status == 200


@pytest.mark.parametrize(
    ("settings", "peer", "headers", "is_trusted"),
    [
        ({}, "127.0.0.1", {}, True),
        ({}, "::ffff:127.0.0.1", {}, True),
        ({}, "192.0.2.7", {}, False),
        ({}, "192.0.2.7", {"X-Forwarded-For": "127.0.0.1"}, False),
        ({}, "127.0.0.1", {"X-Forwarded-For": "192.0.2.7"}, False),
        ({"host": "0.0.0.0"}, "127.0.0.1", {"Host": "evil.example"}, False),
        ({"api_key": "k"}, "192.0.2.7", {"x-api-key": "k"}, True),
    ],
)
def test_without_a_key_only_this_machine_may_erase_tiers_or_see_requests(
    tiny_model, monkeypatch, settings, peer, headers, is_trusted
):
    monkeypatch.setattr("uvicorn.protocols.http.httptools_impl.get_remote_addr", lambda _: (peer, 1))
    with serving(tiny_model, **settings) as server:
        server.fetch(COMPLETIONS, {"prompt": "a", "max_tokens": 1}, headers)
        live = json.loads(server.fetch("/v1/cache/live", headers=headers).data)
        assert (len(live["requests"]), live["requests_hidden"]) == (is_trusted, not is_trusted)
        assert server.fetch(ERASE, b"", headers).status == (200 if is_trusted else 403)
        assert server.fetch("/reset_prefix_cache", b"", headers).status == 200


@pytest.mark.parametrize(
    ("given", "origins"),
    [
        ('["*"]', ["*"]),
        ("[]", []),
        ('["http://a.test", "http://[::1]"]', ["http://a.test", "http://[::1]"]),
        (['["http://a.test"', '"http://b.test"]'], ["http://a.test", "http://b.test"]),
        (["HTTP://A.test:3000/", "http://[::1]"], ["http://a.test:3000", "http://[::1]"]),
    ],
)
def test_origins_read_as_people_write_them(given, origins):
    assert ServerSettings(model="m", allowed_origins=given).allowed_origins == origins


def test_an_origin_without_a_scheme_is_refused():
    with pytest.raises(KvtideError, match="allowed_origins must be \\* or a scheme and a host"):
        ServerSettings.resolve({"model": "m", "allowed_origins": "chat.example.com"})
