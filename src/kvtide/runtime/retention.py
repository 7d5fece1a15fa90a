"""The retention policies that a model can have, and the reason for each that it cannot."""

from pathlib import Path

from kvtide.kv.retention import Policies
from kvtide.kv.retention.base import Retention
from kvtide.kv.retention.dms import DMS
from kvtide.kv.retention.snapkv import SnapKV
from kvtide.kv.retention.window import Window
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.gates import Gates, find_gates
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError

_MAX_POSITION = 2**31 - 1


def context_length(settings: Settings, config: ModelConfig) -> int:
    """For all requests but those under `window`."""
    asked = settings.max_model_len or config.max_positions
    if asked > config.max_positions and SnapshotLayout.of(config.cache, config.max_positions):
        raise KvtideError(
            f"--max-model-len is {asked:,} but the model's context is {config.max_positions:,} tokens; "
            "lower it or leave it out"
        )
    if asked > config.max_positions and settings.kv_retention != Window.name:
        raise KvtideError(
            f"--max-model-len is {asked:,} but the model's context is {config.max_positions:,} tokens; "
            "lower it, leave it out or set --kv-retention window"
        )
    return min(asked, config.max_positions)


def offer_policies(settings: Settings, config: ModelConfig, checkpoint: Checkpoint) -> tuple[Policies, Gates | None]:
    """The policies, and the gates that the backend must load for them."""
    gates, dms = _find_dms(settings, config, checkpoint)
    offered: dict[str, Retention | str] = {Window.name: Window(), SnapKV.name: SnapKV(), DMS.name: dms}
    window = min((mixer.window for mixer in config.groups[0].mixers if mixer.window), default=None)
    if window and window < context_length(settings, config):
        reason = f"the model has a sliding window of {window:,} tokens, which dropping rows would stretch"
        gates, offered = None, dict.fromkeys(offered, reason)
    elif settings.backend == "torch" and settings.kv_overflow:
        refusal = "the torch backend cannot drop rows beside --kv-overflow; use one of the two"
        gates, offered = None, dict.fromkeys(offered, refusal)
    policies = Policies(
        layout=config.groups[0].layout,
        trained_length=config.max_positions,
        offered=offered,
        retention=settings.kv_retention,
        budget=settings.kv_budget,
        max_sliding_len=min(
            settings.max_model_len or max(Policies.max_sliding_len, 16 * config.max_positions), _MAX_POSITION
        ),
    )
    return policies, gates


def _find_dms(settings: Settings, config: ModelConfig, checkpoint: Checkpoint) -> tuple[Gates | None, DMS | str]:
    try:
        gates = find_gates(config, checkpoint, Path(settings.kv_gates).expanduser() if settings.kv_gates else None)
    except KvtideError:
        if settings.kv_gates or settings.kv_retention == DMS.name:
            raise
        # Nobody has asked for them yet, and a client is not told the server's paths.
        return None, "the model's gates cannot be read; start with --kv-retention dms to see why"
    if gates is None:
        return None, "the model has no gates; train them with `kvtide train-dms MODEL`, or name them with --kv-gates"
    return gates, DMS(gates.window, gates.digest, gates.decay)
