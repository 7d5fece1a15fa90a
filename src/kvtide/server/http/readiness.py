"""What /ready says before the routes exist, and while the server drains."""

import asyncio
import math
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from kvtide.server.http.errors import describe
from kvtide.support.errors import EngineDeadError

_WATCHED_SECONDS = 60


class Readiness:
    """Stands before all else. Any other request waits for the routes, and is served to the last."""

    def __init__(self, root_path: str) -> None:
        self._paths = {"/ready", f"{root_path}/ready"}
        self._app: ASGIApp | None = None
        self._opened = asyncio.Event()
        self._probed_at = -math.inf
        self.is_draining = False

    @property
    def is_open(self) -> bool:
        return self._app is not None

    @property
    def is_watched(self) -> bool:
        """Whether a load balancer seems to go by /ready."""
        return time.monotonic() - self._probed_at < _WATCHED_SECONDS

    def open(self, app: ASGIApp) -> None:
        self._app = app
        self._opened.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._paths:
            self._probed_at = time.monotonic()
            if self.is_draining or not self.is_open:
                await unavailable("is shutting down" if self.is_draining else "is starting")(scope, receive, send)
                return
        while self._app is None:
            await self._opened.wait()
        await self._app(scope, receive, send)


def unavailable(state: str) -> ASGIApp:
    return describe(EngineDeadError(f"the server {state}")).response()
