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

    def open(self, prompt: str, root: bytes, reach: int | None) -> Drafter | None:
        """For one sample, given what `prepare` made, and its namespace in the cache."""
        return Drafter(prompt, root, self._history, self._logits, self._max_tokens, reach) if self._max_tokens else None

    def forget(self, tenant: str) -> None:
        if self._history:
            self._history.forget(tenant)
