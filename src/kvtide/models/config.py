"""A model's config.json, read as transformers reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvtide.models.families import FAMILIES, WRAPPERS
from kvtide.models.fields import Fields
from kvtide.models.layers import AttentionSpec
from kvtide.models.spec import ModelSpec
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_json


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelSpec):
    eos_token_ids: frozenset[int]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        if not path.is_file():
            raise KvtideError(f"{folder} has no config.json; give a model folder in the Hugging Face format")
        outer = Fields(read_json(path), path)
        is_wrapped = outer.choice("model_type", (*FAMILIES, *WRAPPERS)) in WRAPPERS
        fields = WRAPPERS[outer.get("model_type")](outer) if is_wrapped else outer
        read_family = FAMILIES[fields.choice("model_type", tuple(FAMILIES))]
        _check_task(outer, "ForConditionalGeneration" if is_wrapped else "ForCausalLM")
        _check_task(fields, "ForCausalLM")
        spec = read_family(fields)
        if not any(isinstance(layer.mixer, AttentionSpec) for layer in spec.layers):
            raise KvtideError(f"{path}: the model has no attention layer; use one that has some")
        return cls(**vars(spec), eos_token_ids=_read_eos([outer, fields], spec.vocab_size))


def _check_task(fields: Fields, task: str) -> None:
    names = fields.get("architectures", [])
    if not isinstance(names, list) or not all(str(name).endswith(task) for name in names):
        raise fields.unsupported("architectures", f"use a text generation ({task}) model")


def _read_eos(sources: list[Fields], vocab_size: int) -> frozenset[int]:
    if (path := sources[0].path.with_name("generation_config.json")).is_file():
        sources.append(Fields(read_json(path), path))
    found: set[int] = set()
    for fields in sources:
        value = fields.get("eos_token_id", [])
        tokens = value if isinstance(value, list) else [value]
        if any(type(token) not in (int, float) or token % 1 for token in tokens):
            raise fields.invalid("eos_token_id", "a token id or a list of them")
        # Some configs write -1, or an id that the model cannot produce, to mean "none".
        found.update(int(token) for token in tokens if 0 <= token < vocab_size)
    return frozenset(found)
