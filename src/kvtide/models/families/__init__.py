"""A file for each `model_type`: from its config.json to its layers and the names of their weights."""

from kvtide.models.families import llama, mistral, qwen2, qwen3

FAMILIES = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
}
