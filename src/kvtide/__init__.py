"""kvtide: an LLM inference server built around its KV cache."""

from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["LLM", "KvtideError", "SamplingParams", "StructuredOutputsParams", "__version__"]

_HOMES = {
    "LLM": "kvtide.llm",
    "KvtideError": "kvtide.support.errors",
    "SamplingParams": "kvtide.sampling_params",
    "StructuredOutputsParams": "kvtide.sampling_params",
}

if TYPE_CHECKING:
    from kvtide.llm import LLM
    from kvtide.sampling_params import SamplingParams, StructuredOutputsParams
    from kvtide.support.errors import KvtideError
else:

    def __getattr__(name: str) -> object:
        """Import on first use, so that the command line starts without NumPy."""
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
