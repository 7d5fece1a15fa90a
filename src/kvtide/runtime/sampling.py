"""The sampling parameters of a request that names none: the checkpoint's, unless the settings say otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvtide.sampling_params import SamplingParams


@dataclass(frozen=True)
class SamplingDefaults:
    values: Mapping[str, Any] = field(default_factory=dict)  # by the names of SamplingParams' fields
    max_tokens: int | None = None  # the operator's limit on every reply

    def params(self, **given: Any) -> SamplingParams:
        """None means not given, and a `max_tokens` that nobody gives runs to the end of the context."""
        values = {**self.values, **{name: value for name, value in given.items() if value is not None}}
        limits = [limit for limit in (values.get("max_tokens"), self.max_tokens) if limit is not None]
        return SamplingParams(**values | {"max_tokens": min(limits, default=None)})
