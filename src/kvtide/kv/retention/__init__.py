"""Policies that drop rows, one a file, and the choice among them."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout
from kvtide.kv.retention.base import Retention, Schedule, least_pages
from kvtide.kv.table import CacheOptions
from kvtide.support.errors import InvalidRequestError

KEEP_ALL = "none"


@dataclass(frozen=True, kw_only=True)
class Policies:
    """What an engine offers. The operator's choice is checked at once."""

    layout: BlockLayout  # of the first group
    block: BlockLayout | None = None  # of the pool, if that is larger
    trained_length: int
    offered: Mapping[str, Retention | str]  # by name: the policy, or why this model cannot have it
    retention: str | None = None  # the operator's, for requests that name none
    budget: int | None = None
    max_sliding_len: int = 2**20  # in place of the context's length, for a policy that slides
    swap_blocks: int = 0  # the most that preempted sequences may keep in host memory

    def __post_init__(self) -> None:
        self._schedule(self.retention, self.budget, "--kv-retention", "--kv-budget")

    @property
    def has_any(self) -> bool:
        return not all(isinstance(policy, str) for policy in self.offered.values())

    def schedule(self, options: CacheOptions) -> Schedule | None:
        """How a request loses rows, if it does. One that asks to keep them is spared the operator's policy."""
        name = options.retention
        if name is None and not ((options.exact or options.read_budget is not None) and options.budget is None):
            name = self.retention
        budget = self.budget if options.budget is None and name not in (None, KEEP_ALL) else options.budget
        return self._schedule(name, budget, "kv_cache.retention", "kv_cache.budget")

    def _schedule(self, name: str | None, budget: int | None, name_field: str, budget_field: str) -> Schedule | None:
        names = ", ".join(self.offered)
        if name is None or name == KEEP_ALL:
            if budget is None:
                return None
            raise InvalidRequestError(
                f"{budget_field} needs a policy that drops rows; set {name_field} to one of {names}", name_field
            )
        if (policy := self.offered.get(name)) is None:
            raise InvalidRequestError(
                f"{name_field} must be one of {names} or {KEEP_ALL}, not {name[:40]!r}", name_field
            )
        if isinstance(policy, str):
            raise InvalidRequestError(f"{name_field} cannot be {name}: {policy}", name_field)
        if budget is None:
            raise InvalidRequestError(
                f"{name_field} {name} needs {budget_field}, the number of rows that a head keeps", budget_field
            )
        least = (least_pages(policy) + 1) * BLOCK_TOKENS
        if budget < least:
            raise InvalidRequestError(
                f"{budget_field} must be at least {least} for {name}, not {budget}: the first and the latest rows "
                f"take {least - BLOCK_TOKENS}, and new ones {BLOCK_TOKENS}",
                budget_field,
            )
        if policy.slides:  # no two rows may be further apart than the model has seen
            budget = min(budget, max(least, self.trained_length))
        return Schedule(policy, int(budget) // BLOCK_TOKENS * BLOCK_TOKENS)


NO_POLICIES = Policies(layout=BlockLayout(0, 0, 0), trained_length=0, offered={})
