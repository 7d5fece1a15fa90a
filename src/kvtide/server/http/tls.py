"""HTTPS."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from kvtide.settings import ServerSettings, flag
from kvtide.support.errors import KvtideError


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """None for plain HTTP. Half a configuration is refused, since it would leave a server less guarded than meant."""
    if not settings.ssl_certfile:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(settings, name):
                raise KvtideError(f"{flag(name)} needs --ssl-certfile; give the server's certificate too")
        return None
    if settings.ssl_cert_reqs and not settings.ssl_ca_certs:
        raise KvtideError("--ssl-cert-reqs needs --ssl-ca-certs; name the authorities that sign clients' certificates")
    certificate, key, authorities = (_path(settings, name) for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    with _refusing("--ssl-certfile and --ssl-keyfile must be a certificate and its own private key, both in PEM"):
        context.load_cert_chain(certificate, key or None, _refuse_password)
    if authorities:
        with _refusing("--ssl-ca-certs must hold certificates in PEM"):
            context.load_verify_locations(authorities)
    if settings.ssl_ciphers:
        with _refusing("--ssl-ciphers must list suites that `openssl ciphers` knows"):
            context.set_ciphers(settings.ssl_ciphers)
    return context


def _path(settings: ServerSettings, name: str) -> str:
    """OpenSSL does not say which file it cannot open."""
    path: str = os.path.expanduser(getattr(settings, name) or "")  # noqa: PTH111 - Path's raises for an unknown user
    if path and not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113
        raise KvtideError(f"cannot read {flag(name)} {path}; check its path and permissions")
    return path


def _refuse_password() -> NoReturn:
    raise KvtideError("the private key is encrypted; decrypt it with `openssl pkey`, and give that as --ssl-keyfile")


@contextmanager
def _refusing(message: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        reason = getattr(error, "reason", None)
        raise KvtideError(message + (f" ({reason.lower().replace('_', ' ')})" if reason else "")) from None
