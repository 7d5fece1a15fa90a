"""The page in a real browser, and a reverse proxy to put before it. Every check waits for its condition."""

import http.client
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def say(page, text):
    """Send a message from the chat box, and return the body of its request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions*") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def sign_in(page, key):
    page.locator("#key").fill(key)
    page.locator("#key").press("Enter")


@contextmanager
def reverse_proxy(address, prefix):
    """Yield the URL under which it serves `address`. Like nginx, it rewrites Host, and names the client."""

    class Relay(BaseHTTPRequestHandler):
        def relay(self):
            if not self.path.startswith(f"{prefix}/"):
                self.send_error(404)
                return
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            headers["X-Forwarded-For"] = self.client_address[0]
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(http.client.HTTPConnection(*address)) as upstream, suppress(ConnectionError):
                upstream.request(self.command, self.path.removeprefix(prefix), body or None, headers)
                response = upstream.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                while data := response.read1():
                    self.wfile.write(data)

        do_GET = do_POST = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}/"
        finally:
            proxy.shutdown()
