"""A server that faces the network: HTTPS, and a proxy's prefix."""

import http.client
import json
import shutil
import ssl
import subprocess
from contextlib import closing

import pytest

from kvtide.server.http.tls import tls_context
from kvtide.settings import ServerSettings
from kvtide.support.endpoint import Endpoint
from kvtide.support.errors import KvtideError
from tests.server.harness import COMPLETIONS, PATIENCE, serving


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificates")
    folder = tmp_path_factory.mktemp("tls")
    for name, secrecy in (("own", "-nodes"), ("other", "-nodes"), ("locked", "-passout pass:secret")):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=kvtide -addext "
        command += f"subjectAltName=IP:127.0.0.1 {secrecy} -keyout {name}.key -out {name}.pem"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True, timeout=PATIENCE)
    return folder


def test_https_under_a_prefix_keeps_every_guard(tiny_model, certificates, monkeypatch):
    monkeypatch.chdir(certificates)
    tls = {"ssl_certfile": "own.pem", "ssl_keyfile": "own.key", "ssl_ca_certs": "other.pem", "ssl_cert_reqs": 2}
    context = ssl.create_default_context(cafile="own.pem")

    def status(path, body=None, key="k"):
        with closing(http.client.HTTPSConnection(*server.address, timeout=PATIENCE, context=context)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), {"x-api-key": key})
            return connection.getresponse().status

    with serving(tiny_model, root_path="/llm", api_key="k", disable_fastapi_docs=True, **tls) as server:
        for refused in (lambda: status("/health"), lambda: server.fetch("/health")):  # no certificate, and no TLS
            with pytest.raises((OSError, http.client.HTTPException)):
                refused()
        for scheme, advice in (("https", "set SSL_CERT_FILE"), ("http", "begins with https://")):
            with pytest.raises(KvtideError, match=advice):
                Endpoint("{}://{}:{}".format(scheme, *server.address), "k").first_model()
        context.load_cert_chain("other.pem", "other.key")
        for prefix in ("/llm", ""):
            assert [status(prefix + COMPLETIONS, {"prompt": "A", "max_tokens": 1}, key) for key in "kx"] == [200, 401]
            assert [status(prefix + path, key="") for path in ("/health", "/")] == [200, 200]
        assert [status(path) for path in ("/llm", "/llmhealth", "/openapi.json")] == [307, 404, 404]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"certfile": None}, "--ssl-keyfile needs --ssl-certfile"),
        ({"keyfile": "absent.key"}, "cannot read --ssl-keyfile absent.key"),
        ({"keyfile": "other.key"}, "its own private key.*mismatch"),
        ({"keyfile": None}, "its own private key"),
        ({"certfile": "locked.pem", "keyfile": "locked.key"}, "is encrypted"),
        ({"cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"ca_certs": "own.key"}, "--ssl-ca-certs must hold"),
        ({"ciphers": "rot13"}, "--ssl-ciphers must list"),
    ],
)
def test_a_wrong_certificate_is_refused_with_the_cause(certificates, monkeypatch, given, message):
    monkeypatch.chdir(certificates)
    settings = {f"ssl_{name}": value for name, value in ({"certfile": "own.pem", "keyfile": "own.key"} | given).items()}
    with pytest.raises(KvtideError, match=message):
        tls_context(ServerSettings(model="m", **settings))
