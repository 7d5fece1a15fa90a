"""Which requests read only some of their pages while they decode."""

from dataclasses import dataclass

from kvtide.kv.table import CacheOptions
from kvtide.support.errors import InvalidRequestError, KvtideError


@dataclass(frozen=True, kw_only=True)
class ReadPolicy:
    """What an engine offers. The operator's choice is checked at once."""

    budget: int | None = None  # the operator's, for requests that name none
    obstacle: str | None = None  # why no request can have one

    def __post_init__(self) -> None:
        if self.budget and self.obstacle:
            raise KvtideError(f"--kv-read-budget cannot be used: {self.obstacle}")

    def budget_of(self, options: CacheOptions, *, drops_rows: bool) -> int:
        """In rows; 0 if it reads all. What a request asks for displaces what the operator chose."""
        if options.exact:
            return 0
        if options.read_budget is None:
            return 0 if drops_rows else self.budget or 0
        if options.read_budget and self.obstacle:
            raise InvalidRequestError(f"kv_cache.read_budget cannot be used: {self.obstacle}", "kv_cache.read_budget")
        if options.read_budget and drops_rows:
            raise InvalidRequestError(
                "kv_cache.read_budget chooses among all rows, and kv_cache.retention and kv_cache.budget drop rows; "
                "leave out one or the other",
                "kv_cache.read_budget",
            )
        return int(options.read_budget)


NO_READ_BUDGET = ReadPolicy()
