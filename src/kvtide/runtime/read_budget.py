"""Whether a model can be read under a budget, and the reason if it cannot."""

from kvtide.kv.read_budget import ReadPolicy
from kvtide.kv.retention import KEEP_ALL
from kvtide.models.config import ModelConfig
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError


def check_read_budget(settings: Settings) -> None:
    if settings.kv_read_budget and settings.kv_retention not in (None, KEEP_ALL):
        raise KvtideError(
            "--kv-read-budget chooses among all rows, and --kv-retention drops rows; leave out one of them, "
            "which a request can still ask for in kv_cache"
        )


def offer_read_budget(settings: Settings, config: ModelConfig) -> ReadPolicy:
    obstacle = "each layer of the model has a sliding window, which already bounds what it reads; leave it out"
    return ReadPolicy(budget=settings.kv_read_budget, obstacle=None if config.sketch_bytes else obstacle)
