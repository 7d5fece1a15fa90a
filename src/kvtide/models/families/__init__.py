"""A file for each `model_type`: from its config.json to its layers and the names of their weights."""

from functools import partial

from kvtide.models.families import gpt_oss, lfm2, llama, nemotron_h, smollm3
from kvtide.models.families.common import unwrap
from kvtide.models.families.deepseek import deepseek_v3, glm4_moe_lite
from kvtide.models.families.gemma import gemma3_text, gemma4_text, gemma4_unified_text
from kvtide.models.families.granite import granite, granitemoe, granitemoehybrid
from kvtide.models.families.mistral import ministral3, mistral, mixtral
from kvtide.models.families.qwen import qwen2, qwen3, qwen3_5_moe_text, qwen3_5_text, qwen3_moe, qwen3_next
from kvtide.models.fields import Fields
from kvtide.models.layers import AttentionSpec
from kvtide.models.spec import ModelSpec
from kvtide.support.errors import KvtideError

FAMILIES = {
    "llama": llama.read,
    "mistral": mistral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "deepseek_v3": deepseek_v3.read,
    "gemma3_text": gemma3_text.read,
    "gemma4_text": gemma4_text.read,
    "gemma4_unified_text": gemma4_unified_text.read,
    "glm4_moe_lite": glm4_moe_lite.read,
    "gpt_oss": gpt_oss.read,
    "granite": granite.read,
    "granitemoe": granitemoe.read,
    "granitemoehybrid": granitemoehybrid.read,
    "lfm2": lfm2.read,
    "ministral3": ministral3.read,
    "mixtral": mixtral.read,
    "nemotron_h": nemotron_h.read,
    "qwen3_5_moe_text": qwen3_5_moe_text.read,
    "qwen3_5_text": qwen3_5_text.read,
    "qwen3_moe": qwen3_moe.read,
    "qwen3_next": qwen3_next.read,
    "smollm3": smollm3.read,
}
# Types whose config holds that of a text model, which is what kvtide runs, beside towers for images or sound.
WRAPPERS = {
    "gemma3": partial(unwrap, text_type="gemma3_text", is_tied=True),
    "gemma4": partial(unwrap, text_type="gemma4_text", is_tied=True),
    "gemma4_unified": partial(unwrap, text_type="gemma4_unified_text", is_tied=True),
    "mistral3": partial(unwrap, text_type="mistral", is_tied=True),
    "qwen3_5": partial(unwrap, text_type="qwen3_5_text", is_tied=False),
    "qwen3_5_moe": partial(unwrap, text_type="qwen3_5_moe_text", is_tied=False),
}


def text_fields(config: Fields) -> Fields:
    kind = config.choice("model_type", (*FAMILIES, *WRAPPERS))
    return WRAPPERS[kind](config) if kind in WRAPPERS else config


def read_model(config: Fields) -> ModelSpec:
    fields = text_fields(config)
    read_family = FAMILIES[fields.choice("model_type", tuple(FAMILIES))]
    _check_task(config, "ForCausalLM" if fields is config else "ForConditionalGeneration")
    _check_task(fields, "ForCausalLM")
    spec = read_family(fields)
    if not any(isinstance(layer.mixer, AttentionSpec) for layer in spec.layers):
        raise KvtideError(f"{config.path}: the model has no attention layer; use one that has some")
    return spec


def _check_task(fields: Fields, task: str) -> None:
    names = fields.get("architectures", [])
    if not isinstance(names, list) or not all(str(name).endswith(task) for name in names):
        raise fields.unsupported("architectures", f"use a text generation ({task}) model")
