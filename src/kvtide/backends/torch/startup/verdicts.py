"""Which binaries have passed their check on this kind of card and driver.

Each has an empty file, so there is nothing to parse or to damage, and replicas that start together need no lock.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from kvtide.support.artifacts import home

VERSION = 2  # of the check, too: a stricter one must not trust these

logger = logging.getLogger(__name__)


class Verdicts:
    def __init__(self, card: str, driver: str) -> None:
        self._folder, self._key = home() / "kernel-checks" / f"v{VERSION}", [card, driver]

    def has_passed(self, digest: str) -> bool:
        return os.path.isfile(self._path(digest))  # noqa: PTH113 - Path's raises in a folder that we may not enter

    def record(self, digests: Iterable[str]) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for digest in digests:
                self._path(digest).touch()
        except OSError as error:
            logger.warning(
                "cannot keep the kernels' check in %s (%s); set KVTIDE_HOME to a writable folder, or each start will "
                "check again",
                self._folder,
                error.strerror,
            )

    def _path(self, digest: str) -> Path:
        return self._folder / hashlib.sha256(json.dumps([*self._key, digest]).encode()).hexdigest()
