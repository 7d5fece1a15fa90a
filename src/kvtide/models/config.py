"""A model's config: its config.json, read as transformers reads it, or what a GGUF file has in its place."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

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
    def read(cls, model: Path) -> Self:
        """Of a folder or a GGUF file."""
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
        spec = read_model(config)
        return cls(**vars(spec), eos_token_ids=_read_eos(sources, spec.vocab_size))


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
