"""What runs a model."""

from collections.abc import Sequence
from typing import Protocol

from kvtide.contract.blocks import BlockStore
from kvtide.contract.layout import CacheLayout
from kvtide.contract.pages import Pages
from kvtide.contract.step import Floats, Step, StepResult


class Pending(Protocol):
    def result(self) -> StepResult:
        """Wait for the step. Call it once.

        After a StepMemoryError, all that the step was to write is undefined, its draws included, and nothing else.
        """


class Backend(Protocol):
    @property
    def layout(self) -> CacheLayout: ...

    @property
    def pages(self) -> Sequence[Pages]:
        """Each group's format."""

    @property
    def blocks(self) -> BlockStore: ...

    @property
    def overlaps(self) -> bool:
        """Whether `submit` returns before the step is done. Only then may a step have `drawn` or `draws_later`."""

    @property
    def budget_obstacle(self) -> str | None:
        """Why its steps may have no `read_budgets`, and what to do about it. None if they may."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def weight_format(self) -> str:
        """Names all that this backend does to the weights which changes results beyond rounding. Part of every key."""

    def load_gates(self, weights: Floats, biases: Floats) -> None:
        """Linear gates on the first group's normalized inputs: [layers, KV heads, hidden] and [layers, KV heads]."""

    def submit(self, step: Step) -> Pending:
        """Steps run in the order of these calls. The step's arrays must not change until its result is taken."""

    def draw(self, step: Step) -> None:
        """The last step had `draws_later`, and here it is again with its draws, edits and masks."""
