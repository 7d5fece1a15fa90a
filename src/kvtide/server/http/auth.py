"""API keys. Each belongs to a tenant, whose cached blocks no other can find."""

import hashlib
import hmac
import os
from collections.abc import Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from kvtide.server.http.errors import describe
from kvtide.support.errors import InvalidRequestError

_OPEN_PATHS = frozenset({"/health", "/ready", "/version", "/metrics"})  # probes and scrapers carry no key


class Authenticate:
    """Sets `request.state.tenant`. It guards every path that is not listed as open, so a new route starts closed."""

    def __init__(self, app: ASGIApp, names: Mapping[str, str | None]) -> None:
        self._app = app
        self._tenants = {_digest(os.fsencode(key)): name for key, name in names.items()}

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
            offered = _digest(key.strip())
            # Digests of equal length, and all of them: the time taken tells nothing about any key.
            if sum(hmac.compare_digest(offered, known) for known in self._tenants):
                name = self._tenants[offered]
                return offered if name is None else _digest(os.fsencode(name), b"named tenant")
        return None


def _is_open(path: str) -> bool:
    # The dashboard's files are the same for everyone, and the page must load in order to ask for a key.
    return path in _OPEN_PATHS or path == "/" or path.startswith("/dashboard/")


def _digest(text: bytes, kind: bytes = b"tenant") -> str:
    """Stored blocks are found by it. The kind keeps a name from standing for a key that is spelled the same."""
    return hashlib.sha256(b"kvtide %b\0%b" % (kind, text)).hexdigest()
