"""Mistral 3 wraps a text model, such as Ministral 3, beside a vision tower that kvtide does not run."""

from kvtide.models.fields import Fields


def unwrap(config: Fields) -> Fields:
    """The head belongs to the wrapper, and so does the choice to tie it."""
    tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", True)}
    return Fields(config.table("text_config") | tied, config.path).with_defaults(model_type="mistral")
