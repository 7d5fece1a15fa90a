from collections.abc import Sequence
from typing import Protocol

from kvtide.step import Step, StepResult


class Backend(Protocol):
    @property
    def weight_bytes(self) -> int: ...

    def run(self, step: Step) -> StepResult: ...

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each (source, target) pair of blocks, in order."""
