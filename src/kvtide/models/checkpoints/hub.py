"""Find a model's folder: on disk, in the Hugging Face cache, or by downloading it."""

import json
import logging
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from kvtide.models.checkpoints.safetensors import INDEX_FILE, SINGLE_FILE, weight_files
from kvtide.models.config import ModelConfig
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_json
from kvtide.support.sizes import format_size

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_OPTIONAL_FILES = re.compile(
    r"(generation_config|special_tokens_map)\.json|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_LISTING_SECONDS = 60
_CHECK_SECONDS = 5  # of a model that can start without the answer

logger = logging.getLogger(__name__)


def locate(model: str, revision: str | None = None) -> Path:
    """Return the folder of a model. One that is complete in the cache needs no network, and is not updated."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if model and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise KvtideError(f"{model!r} is a file; give the folder that holds config.json and the safetensors weights")
    try:
        cached = _find_cached(model, revision or "main")
        return _complete(model, cached) if cached else _download(model, revision)
    except KvtideError:
        raise
    except Exception as error:  # the hub's client lets through errors of transports that vary with its version
        raise KvtideError(_explain(error, model, revision)) from error


def _find_cached(model: str, revision: str) -> Path | None:
    """A snapshot with all that no model can do without.

    Reads the cache's documented layout, because the client's own lookup imports its whole HTTP stack.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if os.path.isfile(reference) else revision  # noqa: PTH113
    folder = repository / "snapshots" / commit
    if not all(os.path.isfile(folder / name) for name in ("config.json", *_TOKENIZER_FILES)):  # noqa: PTH113
        return None
    return folder if all(path.is_file() for path in weight_files(folder)) else None


def _complete(model: str, folder: Path) -> Path:
    """Only the hub's listing tells a file that a model does not have from one that was never fetched."""
    from huggingface_hub.constants import HF_HUB_OFFLINE

    try:
        names = read_json(_listing_path(folder))["files"]
    except KvtideError:  # another tool filled the cache
        if HF_HUB_OFFLINE:
            return folder
        try:
            names = list(_list_files(model, folder.name, _CHECK_SECONDS))
        except Exception:
            logger.warning("the hub cannot be asked whether the cached %s is complete; using it as it is", model)
            return folder
        _save_listing(folder, names)
    for name in filter(_OPTIONAL_FILES.fullmatch, names):
        if not (folder / name).is_file():
            _fetch(model, folder, name)
    return folder


def _listing_path(folder: Path) -> Path:
    return folder.parents[1] / "kvtide-listings-v1" / f"{folder.name}.json"


def _save_listing(folder: Path, names: list[str]) -> None:
    with suppress(OSError):  # a read-only cache still serves
        _listing_path(folder).parent.mkdir(exist_ok=True)
        _listing_path(folder).write_text(json.dumps({"files": names}))


def _list_files(model: str, revision: str | None, seconds: float) -> dict[str, int | None]:
    """Each with its size."""
    from huggingface_hub.hf_api import HfApi

    # Unlike the client's other calls this one does not retry, so a machine without a network hears of it at once.
    listing = HfApi().model_info(model, revision=revision, files_metadata=True, timeout=seconds)
    return {file.rfilename: file.size for file in listing.siblings or ()}


def _fetch(model: str, folder: Path, name: str) -> None:
    from huggingface_hub.hf_api import HfApi

    # The folder is named for its commit, which holds still even if the branch moves.
    HfApi().hf_hub_download(model, name, revision=folder.name)


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub.hf_api import HfApi
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled

    sizes = _list_files(model, revision, _LISTING_SECONDS)
    if "config.json" not in sizes or not sizes.keys() & {SINGLE_FILE, INDEX_FILE}:
        raise KvtideError(f"{model} has no config.json with safetensors weights; choose a model in that format")
    folder = Path(HfApi().hf_hub_download(model, "config.json", revision=revision)).parent
    ModelConfig.read(folder)  # refuse an unsupported model before fetching gigabytes of it
    for name in _TOKENIZER_FILES:
        if name not in sizes:
            raise KvtideError(f"{model} has no {name}; save it to a folder with transformers, which writes one")
    _save_listing(folder, list(sizes))
    for name in (*_TOKENIZER_FILES, *filter(_OPTIONAL_FILES.fullmatch, sizes)):
        _fetch(model, folder, name)
    if SINGLE_FILE in sizes:
        weights = [SINGLE_FILE]
    else:
        _fetch(model, folder, INDEX_FILE)
        weights = [path.name for path in weight_files(folder)]
    for name in weights:
        if name not in sizes:
            raise KvtideError(f"{model} lacks the shard {name}; choose another revision or model")
        # The client draws its bars only on a terminal, and a log should show why the start is slow too.
        if not (folder / name).is_file() and not are_progress_bars_disabled():
            size = sizes[name]  # a mirror may not tell
            print(
                f"Downloading {model}: {name}" + (f", {format_size(size)}" if size else ""), file=sys.stderr, flush=True
            )
        _fetch(model, folder, name)
    return folder


def _explain(error: Exception, model: str, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the wrapper only says that something went wrong
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.HFValidationError):
        return f"there is no folder {model!r}; give a model's folder, or a hub name of the form owner/model"
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated; accept its terms on its Hugging Face page, then {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}; give one of its branches, tags or commits"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return f"{model} is neither a folder nor a model that the hub offers; check the name, or if private, {log_in}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model} is not fully downloaded and HF_HUB_OFFLINE is set; unset it, or give a model's folder"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"cannot download {model} ({cause}); check the network and the free disk space, or give a model's folder"
