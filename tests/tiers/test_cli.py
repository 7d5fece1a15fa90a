"""kvtide cache"""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvtide.kv.tiers.base import tenant_id
from kvtide.kv.tiers.naming import record_name
from kvtide.kv.tiers.record import pack
from testkit.servers import HOST, free_ports
from tests.tiers.items import chain, held

BODIES = [{"prompt": "caf\u00e9\u2028one"}, {"messages": [{"role": "system", "content": "two"}]}]
LINES = [json.dumps(body, ensure_ascii=False) for body in BODIES]


def records(count, tenant="a"):
    return [item._replace(parts=pack(item.key, "raw", bytes(448))) for item in chain("a", count, tenant)]


@pytest.mark.parametrize("kind", ["file", "redis", "s3"])
def test_list_verify_and_clear(cache, opened, url_of, kind):
    url = url_of(kind)
    tier = opened(url)
    good, cut, swapped = records(3)
    tier.put([good, cut, swapped, *records(1, "b")])
    assert cache("list", url) == (
        0,
        f"{tier.name}: 4 blocks, 2.0 KiB\n"
        f"  tenant {tenant_id('a').hex()}: 3 blocks, 1.5 KiB\n"
        f"  tenant {tenant_id('b').hex()}: 1 block, 512 B\n"
        "  unknown model: 4 blocks, 2.0 KiB\n",
    )
    assert cache("verify", url) == (0, f"{tier.name}: 4 blocks checked, 0 damaged\n")

    tier.put([cut._replace(parts=cut.parts[:1]), swapped._replace(parts=good.parts)])
    status, output = cache("verify", url)
    assert status == 1
    assert f"{record_name(cut.key)}: it has 0 of its 448 bytes" in output
    assert f"{record_name(swapped.key)}: it belongs to another key" in output
    assert cache("verify", "--delete", url)[0] == 0
    assert held(tier, [good, cut, swapped]) == [True, False, False]
    assert cache("clear", url) == (0, f"{tier.name}: deleted 2 blocks\n")
    assert held(tier, [good]) == [False]


def test_tiers_come_from_the_servers_settings(cache, opened, tmp_path, monkeypatch):
    opened(str(tmp_path))
    assert "no tier given" in cache("list")[1]
    config = tmp_path / "server.yaml"
    config.write_text(f"port: 8001\nkv-tier:\n- memory://\n- {tmp_path}\n")
    assert cache("list", "--config", config) == (0, f"file://{tmp_path}: 0 blocks, 0 B\n")
    monkeypatch.setenv("KVTIDE_KV_TIER", str(tmp_path))
    assert cache("list") == (0, f"file://{tmp_path}: 0 blocks, 0 B\n")


def test_a_slip_in_one_tier_clears_none(cache, opened, tmp_path):
    tier = opened(str(tmp_path))
    tier.put(records(1))
    for slip, reason in ((tmp_path / "typo", "check the path"), (f"redis://{HOST}:{free_ports(1)[0]}", "refused")):
        status, output = cache("clear", tmp_path, slip)
        assert (status, reason in output, output.count("\n")) == (1, True, 1)
    assert held(tier, records(1)) == [True]
    assert not (tmp_path / "typo").exists()
    assert "lives inside its server" in cache("clear", "memory://")[1]


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        status, reply = 200, {"prompt_tokens": 1200, "cached_tokens": 32}
        if (self.path, self.headers["Authorization"]) != ("/v1/cache/warm", "Bearer key"):
            status, reply = 401, {"error": {"message": "wrong key"}}
        elif body.get("prompt") == "long":
            status, reply = 400, {"error": {"message": "too long"}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def warm(cache, tmp_path):
    """Warms from a file with the given contents, and also returns the bodies that were posted."""
    with HTTPServer((HOST, 0), Recorder) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def run(name, text, encoding="utf-8", key="key"):
            (tmp_path / name).write_bytes(text.encode(encoding))
            result = cache("warm", tmp_path / name, "--url", f"{HOST}:{server.server_port}/v1", "--api-key", key)
            return *result, server.bodies

        yield run
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.jsonl", "\n".join(LINES), "utf-8"),
        ("A.JSONL", "\r\n\r\n".join(["", *LINES, ""]), "utf-8-sig"),
        ("a.jsonl.txt", "\r\n".join(LINES), "utf-16"),
        ("joined.ndjson", "\n\ufeff".join(LINES), "utf-8-sig"),
        ("batch.jsonl", "\n".join(json.dumps({"custom_id": "a", "body": body}) for body in BODIES), "utf-8"),
        ("a.json", json.dumps(BODIES, indent=2), "utf-8"),
    ],
)
def test_warm_posts_each_body_however_the_file_was_saved(warm, name, text, encoding):
    status, output, bodies = warm(name, text, encoding)
    assert (status, bodies, output.count("1,200 tokens, 32 cached before")) == (0, BODIES, 2)


def test_warm_posts_plain_text_as_one_prompt(warm):
    assert warm("a.txt", "{ A manual.\r\n\r\nPage 2.\r\n", "utf-8-sig")[2] == [{"prompt": "{ A manual.\n\nPage 2.\n"}]


@pytest.mark.parametrize(
    ("text", "reason"),
    [("\n", "is empty"), (f"{LINES[0]}\n\n{{", "line 3: not valid JSON"), (f"{LINES[0]}\n[]", "line 2: expected")],
)
def test_warm_posts_nothing_from_a_bad_file(warm, text, reason):
    status, output, bodies = warm("a.jsonl", text)
    assert (status, reason in output, bodies) == (1, True, [])


def test_warm_goes_on_after_a_refused_document(warm):
    status, output, bodies = warm("a.jsonl", f'{{"prompt": "long"}}\n{LINES[0]}')
    assert (status, len(bodies)) == (1, 2)
    assert "line 1: refused: too long" in output
    assert "refused 1 of 2 documents" in output


def test_warm_stops_at_a_wrong_key(warm):
    status, output, bodies = warm("a.jsonl", "\n".join(LINES), key="hunter2")
    assert (status, len(bodies), "check --api-key" in output, "hunter2" in output) == (1, 1, True, False)


def test_warm_says_when_no_server_runs(cache):
    assert "start the server" in cache("warm", __file__, "--url", f"{HOST}:{free_ports(1)[0]}")[1]
