"""--download-dir and --hf-token."""

import os
import threading
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager

_LOCK = threading.RLock()


@contextmanager
def hub_access(download_dir: str | None, token: str | None) -> Iterator[None]:
    """Within it, they hold for the hub's client in this process and in those that it starts, such as replicas."""
    with ExitStack() as undo:
        if download_dir or token:
            undo.enter_context(_LOCK)
        if token:
            _set(os.environ, "HF_TOKEN", token, undo)
        if download_dir:
            from huggingface_hub import constants  # which reads the variable only once

            for place in (vars(constants), os.environ):
                _set(place, "HF_HUB_CACHE", os.path.expanduser(download_dir), undo)  # noqa: PTH111 - Path's may raise
        yield


def _set(place: MutableMapping[str, str], name: str, value: str, undo: ExitStack) -> None:
    if name in place:
        undo.callback(place.__setitem__, name, place[name])
    else:
        undo.callback(place.pop, name, None)
    place[name] = value
