"""Keeps web pages away from a server that they were not invited to, and tells its own machine from others."""

import ipaddress
import socket
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from kvtide.server.http.errors import describe
from kvtide.settings import ServerSettings

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip", "via")


class CheckSource:
    """Sets `request.state.is_local`: whether the caller is on this machine, and is no stranger's web page."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._origins = settings.allowed_origins
        machine = socket.gethostname().lower()
        short = machine.partition(".")[0]
        self._hosts = {"localhost", machine, short, f"{short}.local", settings.host.lower(), *settings.allowed_hosts}
        # Elsewhere a server has names that it cannot know, and with a key a page gains nothing by reaching it.
        self._checks_host = not settings.num_tenants and not _is_wildcard(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        # A page can point a name of its own at 127.0.0.1, and is then of the same origin as the server.
        is_own_host = self._is_own(host)
        if not is_own_host and self._checks_host and _is_loopback(scope.get("server")):
            refusal = f"this server does not answer to the Host {host!r:.200}; add it with --allowed-hosts"
        elif origin and not self._is_welcome(origin, host, headers):
            refusal = f"pages from {origin!r:.200} may not call this server; add it with --allowed-origins"
        else:
            is_direct = not any(name in headers for name in _PROXY_HEADERS)
            scope.setdefault("state", {})["is_local"] = is_own_host and is_direct and _is_loopback(scope.get("client"))
            await self._app(scope, receive, send)
            return
        await describe(HTTPException(403, refusal)).response(scope["path"])(scope, receive, send)

    def _is_own(self, host: str) -> bool:
        name = host.partition("]")[0][1:] if host.startswith("[") else host.partition(":")[0].removesuffix(".")
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return not host or name.endswith((".localhost", ".internal")) or not self._hosts.isdisjoint({name, "*"})

    def _is_welcome(self, origin: str, host: str, headers: Headers) -> bool:
        # A proxy may change the scheme or the Host. The browser's own verdict, which no page can set, outlasts that.
        is_own = origin in (f"http://{host}", f"https://{host}") or headers.get("sec-fetch-site") == "same-origin"
        return is_own or origin in self._origins or "*" in self._origins


def is_trusted(http: Request, settings: ServerSettings) -> bool:
    """Whether the caller may delete from tiers, and see requests that may be others'."""
    return bool(settings.num_tenants or http.state.is_local)


def _is_wildcard(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_unspecified
    return False


def _is_loopback(peer: tuple[str, int | None] | None) -> bool:
    with suppress(ValueError):
        return peer is not None and ipaddress.ip_address(peer[0].removeprefix("::ffff:")).is_loopback
    return False
