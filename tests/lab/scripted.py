"""A small server that notes what it is asked, and misbehaves as a test tells it to."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def stream(body, *, missing=0, **usage):
    """A well-formed reply, but for `missing` tokens and the given usage fields."""
    count = body["max_tokens"] - missing
    choice = {"text": "a"} if "prompt" in body else {"delta": {"content": "a"}}
    usage = {"prompt_tokens": len(body.get("prompt", "text")), "completion_tokens": count} | usage
    return event(choices=[choice]) * count + event(choices=[], usage=usage) + DONE


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(b'{"data": [{"id": "scripted"}]}', kind="application/json")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_warm_up = body["max_tokens"] == 4 and len(body.get("prompt", "8 tokens")) == 8
        if is_warm_up and not self.server.answers_warm_up:
            self.send(stream(body))
            return
        with self.server.lock:
            index = len(self.server.bodies)
            self.server.bodies.append(body)
        self.server.answer(self, body, index)

    def send(self, data, status=200, kind="text/event-stream", length=None):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            data, status = b'{"error": "wrong key"}', 401
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", length or len(data))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = lambda handler, body, index: handler.send(stream(body))
        self.answers_warm_up = False
        self.key = None
        self.bodies = []
        self.lock = threading.Lock()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def prompts(self):
        return [body["prompt"] for body in self.bodies]

    @property
    def sizes(self):
        return [(len(body["prompt"]), body["max_tokens"]) for body in self.bodies]

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
