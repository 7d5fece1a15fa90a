"""A model's config: its config.json, read as transformers reads it, or what a GGUF file has in its place."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kvtide.models.checkpoints.gguf.config import read_config, read_metadata
from kvtide.models.checkpoints.gguf.file import is_gguf
from kvtide.models.families import read_model, text_fields
from kvtide.models.fields import Fields
from kvtide.models.spec import ModelSpec
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_json


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelSpec):
    eos_token_ids: frozenset[int]

    @classmethod
    def read(cls, model: Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """Of a folder or a GGUF file. `overrides` may change the RoPE and `max_position_embeddings`."""
        if is_gguf(model):
            config = read_config(read_metadata(model))
            sources = [config]
        else:
            if not (path := model / "config.json").is_file():
                raise KvtideError(
                    f"{model} has no config.json; give a GGUF file, or a folder in the Hugging Face format"
                )
            config = Fields(read_json(path), path)
            sources = [config, text_fields(config)]
            if (path := model / "generation_config.json").is_file():
                sources.append(Fields(read_json(path), path))
        spec = read_model(_overridden(config, overrides) if overrides else config)
        return cls(**vars(spec), eos_token_ids=_read_eos(sources, spec.vocab_size))


def _overridden(config: Fields, overrides: Mapping[str, Any]) -> Fields:
    """Old and new configs keep the RoPE under different names, and an override may use either for either."""
    if config.get("text_config"):
        return config.replacing(text_config=_overridden(config.within("text_config"), overrides).values)
    given = Fields(dict(overrides), Path("--hf-overrides"))
    changes = given.table("rope_scaling") | given.table("rope_parameters")
    changes |= {"rope_theta": given.number("rope_theta")} if given.get("rope_theta") else {}
    if given.get("max_position_embeddings"):
        config = config.replacing(max_position_embeddings=given.count("max_position_embeddings"))
    if not changes:
        return config
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    table = config.table(key)
    if any(isinstance(value, dict) for value in (*table.values(), *changes.values())):
        raise KvtideError("--hf-overrides cannot change a RoPE that differs by layer; edit a copy of config.json")
    if changes.keys() & {"type", "rope_type"}:  # another scaling keeps only what is not scaling
        table = {name: value for name, value in table.items() if name in ("rope_theta", "partial_rotary_factor")}
    return config.replacing(**{key: table | changes})


def _read_eos(sources: list[Fields], vocab_size: int) -> frozenset[int]:
    found: set[int] = set()
    for fields in sources:
        value = fields.get("eos_token_id", [])
        tokens = value if isinstance(value, list) else [value]
        if any(type(token) not in (int, float) or token % 1 for token in tokens):
            raise fields.invalid("eos_token_id", "a token id or a list of them")
        # Some configs write -1, or an id that the model cannot produce, to mean "none".
        found.update(int(token) for token in tokens if 0 <= token < vocab_size)
    return frozenset(found)
