"""What an engine's drafters share."""

from kvtide.engine.speculation.drafter import REACH, Drafter, first_logits
from kvtide.engine.speculation.history import History, as_text


class Speculator:
    """For the engine's thread, except for `prepare`."""

    def __init__(self, max_tokens: int, *, has_history: bool) -> None:
        self._max_tokens = max_tokens
        self._history = History() if max_tokens and has_history else None
        self._logits = first_logits()

    def prepare(self, prompt: list[int]) -> str:
        return as_text(prompt[-REACH:]) if self._max_tokens else ""

    def open(self, prompt: str, root: bytes | None, reach: int | None) -> Drafter | None:
        """For one sample, given what `prepare` made, and the cache's namespace whose history it shares, if any."""
        if not self._max_tokens:
            return None
        return Drafter(prompt, root or b"", self._history if root else None, self._logits, self._max_tokens, reach)

    def forget(self, tenant: str) -> None:
        if self._history:
            self._history.forget(tenant)
