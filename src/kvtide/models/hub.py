"""Find a model's folder: on disk, in the Hugging Face cache, or by downloading it."""

import os
from pathlib import Path

import huggingface_hub  # loads its parts on first use, so a folder costs no import time

from kvtide.errors import KvtideError
from kvtide.models.checkpoint import INDEX_FILE, SINGLE_FILE, weight_files
from kvtide.models.config import ModelConfig

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    INDEX_FILE,
)


def locate(model: str, revision: str | None = None) -> Path:
    """Return the folder of a model. One that is complete in the cache needs no network, and is not updated."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if model and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise KvtideError(f"{model!r} is a file; give the folder that holds config.json and the safetensors weights")
    if not _is_hub_name(model):
        raise KvtideError(f"there is no folder {model!r}; give a model's folder, or a hub name of the form owner/model")
    try:
        return _find_cached(model, revision) or _download(model, revision)
    except KvtideError:
        raise
    except Exception as error:  # the hub's client lets through errors of transports that vary with its version
        raise KvtideError(_explain(error, model, revision)) from error


def _is_hub_name(model: str) -> bool:
    from huggingface_hub.utils._validators import validate_repo_id

    try:
        validate_repo_id(model)
    except ValueError:
        return False
    return True


def _find_cached(model: str, revision: str | None) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # The weights arrive last, so with them present an absent optional file is one that the model does not have.
    return folder if all(path.is_file() for path in [folder / "tokenizer.json", *weight_files(folder)]) else None


def _download(model: str, revision: str | None) -> Path:
    offered = set(huggingface_hub.list_repo_files(model, revision=revision))
    if "config.json" not in offered or not offered & {SINGLE_FILE, INDEX_FILE}:
        raise KvtideError(f"{model} has no config.json with safetensors weights; choose a model in that format")
    folder = Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision)).parent
    ModelConfig.read(folder)  # refuse an unsupported model before fetching gigabytes of it
    if "tokenizer.json" not in offered:
        raise KvtideError(f"{model} has no tokenizer.json; save it to a folder with transformers, which writes one")

    def fetch(name: str) -> None:
        # The folder is named for its commit, which holds still even if the branch moves.
        huggingface_hub.hf_hub_download(model, name, revision=folder.name)

    for name in _SMALL_FILES:
        if name in offered:
            fetch(name)
    for path in weight_files(folder):
        fetch(path.name)
    return folder


def _explain(error: Exception, model: str, revision: str | None) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated; accept its terms on its Hugging Face page, then {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}; give one of its branches, tags or commits"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{model} lacks the file {Path(error.response.url.path).name}; choose another revision or model"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return f"{model} is neither a folder nor a model that the hub offers; check the name, or if private, {log_in}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model} is not fully downloaded and HF_HUB_OFFLINE is set; unset it, or give a model's folder"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"cannot download {model} ({cause}); check the network and the free disk space, or give a model's folder"
