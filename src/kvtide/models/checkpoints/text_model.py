"""Finds the text model among a checkpoint's tensors."""

import re
from collections.abc import Collection
from pathlib import Path

from kvtide.support.files import read_json

_WRAPPED = re.compile(r"(?:model\.)?language_model\.(?:model\.)?(.+)")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def text_names(folder: Path, names: Collection[str]) -> dict[str, str]:
    """For each of its tensors, the name that it would have in a plain model.

    Towers for images and sound are left out, and so are the layers that predict further tokens.
    """
    inner = {name: match[1] for name in names if (match := _WRAPPED.fullmatch(name))}
    if inner:
        plain = {name: own if own.startswith("lm_head.") else f"model.{own}" for name, own in inner.items()}
        return {name: name for name in names if name.startswith("lm_head.")} | plain
    num_layers = _first_predicting_layer(folder)
    return {
        name: re.sub(r"^backbone\.", "model.", name)
        for name in names
        if not name.startswith("mtp.")
        and not (num_layers and (match := _LAYER.match(name)) and int(match[1]) >= num_layers)
    }


def _first_predicting_layer(folder: Path) -> int | None:
    """Some families number them on from the model's own."""
    config = read_json(path) if (path := folder / "config.json").is_file() else {}
    count = config.get("num_hidden_layers")
    has_some = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")
    return count if has_some and isinstance(count, int) else None
