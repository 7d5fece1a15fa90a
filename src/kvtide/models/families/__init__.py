"""A file for each `model_type`: from its config.json to its layers and the names of their weights."""

from kvtide.models.families import (
    granite,
    granitemoe,
    granitemoehybrid,
    llama,
    ministral3,
    mistral,
    mistral3,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)

FAMILIES = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "granite": granite.read,
    "granitemoe": granitemoe.read,
    "granitemoehybrid": granitemoehybrid.read,
    "ministral3": ministral3.read,
    "mixtral": mixtral.read,
    "qwen3_moe": qwen3_moe.read,
    "smollm3": smollm3.read,
}
# Types whose config holds that of a text model, which is what kvtide runs.
WRAPPERS = {"mistral3": mistral3.unwrap}
