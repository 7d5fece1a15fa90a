"""Who is shown which credentials. The endpoint and every source of credentials are one mock on loopback."""

import json
import os
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvtide.support.errors import KvtideError
from testkit.servers import HOST

ROLE = {"AccessKeyId": "role-key", "SecretAccessKey": "s", "Token": "role-token", "Expiration": "2100-01-01T00:00:00Z"}
SPELLINGS = ["endpoint=", "AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_endpoint_url"]
WEB_IDENTITY = {"AWS_WEB_IDENTITY_TOKEN_FILE": "{token}", "AWS_ROLE_ARN": "arn:aws:iam::1:role/a"}
# The client's address for AWS_CONTAINER_CREDENTIALS_RELATIVE_URI is fixed, so no mock can stand in for that one.
SOURCES = {
    "instance": {},
    "pod": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "{url}/pod", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "{token}"},
    "half a pod": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "{url}/pod"},
    "web identity": WEB_IDENTITY,
    "half a web identity": {"AWS_WEB_IDENTITY_TOKEN_FILE": "{token}", "AWS_ENDPOINT_URL_STS": "{url}"},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization", "")))
        if self.path.startswith("/bucket"):
            body = "<ListBucketResult></ListBucketResult>"
        else:
            body = json.dumps(ROLE) if self.path.endswith(("/role", "/pod")) else "role"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud(monkeypatch):
    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.requests, server.url = [], f"http://{HOST}:{server.server_port}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"{server.url}/sts")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def tier_url(cloud, monkeypatch, tmp_path):
    """Names the mock as the endpoint in one of the SPELLINGS, and sets these variables."""

    def tier_url(spelling, variables):
        (tmp_path / "token").write_text("token")
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(url=cloud.url, token=tmp_path / "token"))
        if spelling == "endpoint=":
            return f"s3://bucket?endpoint={cloud.url}"
        monkeypatch.setenv(spelling, cloud.url)
        return "s3://bucket"

    return tier_url


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_endpoint_without_keys_is_refused_and_nobody_is_asked(opened, cloud, tier_url, spelling, source):
    with pytest.raises(KvtideError, match="an endpoint needs keys"):
        opened(tier_url(spelling, SOURCES[source]))
    assert cloud.requests == []


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_endpoint_is_shown_the_given_keys_and_no_role(opened, cloud, tier_url, spelling):
    opened(tier_url(spelling, SOURCES["pod"] | {"AWS_ACCESS_KEY_ID": "my-key", "AWS_SECRET_ACCESS_KEY": "s"}))
    ((path, authorization),) = cloud.requests
    assert path.startswith("/bucket")
    assert "Credential=my-key/" in authorization


def test_a_store_that_exchanges_the_web_identity_itself_needs_no_keys(opened, cloud, tier_url):
    with socket.create_server((HOST, 0)) as store:
        endpoint = f"https://{HOST}:{store.getsockname()[1]}"
        variables = WEB_IDENTITY | {"AWS_ENDPOINT_URL_STS": endpoint}
        opened(tier_url("AWS_ENDPOINT", variables) + f"?endpoint={endpoint}&timeout=200ms")
        assert select.select([store], [], [], 0)[0], "the store is asked"
    assert cloud.requests == []


@pytest.mark.parametrize(
    ("endpoint", "is_amazon_s3"),
    [
        ("https://s3.amazonaws.com", True),
        ("https://s3.eu-west-1.amazonaws.com", True),
        ("https://s3-fips.dualstack.us-gov-west-1.amazonaws.com", True),
        ("https://bucket.vpce-1a2b3c4d-5e6f.s3.us-east-1.vpce.amazonaws.com", True),
        ("https://s3.cn-north-1.amazonaws.com.cn", True),
        ("http://s3.eu-west-1.amazonaws.com", False),
        ("https://s3.amazonaws.com.example", False),
        ("https://example/s3.amazonaws.com", False),
        ("https://s3-1.us-east-1.elb.amazonaws.com", False),
        ("https://s3.execute-api.us-east-1.amazonaws.com", False),
    ],
)
def test_a_role_is_for_amazon_s3_over_tls(endpoint, is_amazon_s3):
    from kvtide.kv.tiers.s3_client import may_see_role

    assert may_see_role(endpoint, {}) == is_amazon_s3  # it only reads the text
