"""API keys. Each key is a tenant, whose cached blocks no other can find."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from kvtide.server.http.errors import describe
from kvtide.support.errors import InvalidRequestError

_OPEN_PATHS = frozenset({"/health", "/ready", "/version", "/metrics"})  # probes and scrapers carry no key


class Authenticate:
    """Sets `request.state.tenant`. It guards every path that is not listed as open, so a new route starts closed."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._tenants = [_tenant_of(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant = self._identify(scope) if self._tenants and not _is_open(scope["path"]) else ""
        if tenant is None:
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            await describe(InvalidRequestError(message, code="invalid_api_key")).response(scope["path"])(
                scope, receive, send
            )
            return
        scope.setdefault("state", {})["tenant"] = tenant
        await self._app(scope, receive, send)

    def _identify(self, scope: Scope) -> str | None:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        for key in (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")):
            offered = _tenant_of(key.strip())
            # Digests of equal length, and all of them: the time taken tells nothing about any key.
            if sum(hmac.compare_digest(offered, tenant) for tenant in self._tenants):
                return offered
        return None


def _is_open(path: str) -> bool:
    # The dashboard's files are the same for everyone, and the page must load in order to ask for a key.
    return path in _OPEN_PATHS or path == "/" or path.startswith("/dashboard/")


def _tenant_of(key: bytes) -> str:
    return hashlib.sha256(b"kvtide tenant\0" + key).hexdigest()
