"""--root-path."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class StripPrefix:
    """Some proxies pass their prefix on and some do not. It is outermost, so that guards and routes see one path."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope["path"]
        if path == self._prefix:  # the dashboard's links are relative
            app = RedirectResponse(f"{path}/")
        elif path.startswith(f"{self._prefix}/"):
            scope = {**scope, "path": path.removeprefix(self._prefix)}
        await app(scope, receive, send)
