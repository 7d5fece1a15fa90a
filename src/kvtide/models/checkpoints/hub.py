"""Find a model's folder or GGUF file: on disk, in the Hugging Face cache, or by downloading it."""

import json
import logging
import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from kvtide.models.checkpoints.gguf.config import ARCHITECTURES
from kvtide.models.checkpoints.gguf.file import read_gguf, read_header
from kvtide.models.checkpoints.gguf.metadata import read_architecture
from kvtide.models.checkpoints.gguf.names import choose_model, find_models, listed, part_names
from kvtide.models.checkpoints.quantized.methods import read_method
from kvtide.models.checkpoints.safetensors import INDEX_FILE, SINGLE_FILE, weight_files
from kvtide.models.families import read_model
from kvtide.models.fields import Fields
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_json
from kvtide.support.sizes import format_size

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_OPTIONAL_FILES = re.compile(
    r"(generation_config|special_tokens_map)\.json|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_LISTING_SECONDS = 60
_CHECK_SECONDS = 5  # of a model that can start without the answer
_HEADER_BYTES = 2**25  # the largest vocabularies take half of it

logger = logging.getLogger(__name__)


def locate(model: str, revision: str | None = None) -> Path:
    """Return a model's folder, or its first GGUF file. On the hub, owner/model:NAME names one of several of those.

    A model that is complete in the cache needs no network, and is not updated.
    """
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if model and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long
        return _find_in(path)
    if os.path.isfile(path):  # noqa: PTH113
        return read_gguf(path).path
    if os.path.islink(path):  # noqa: PTH114
        raise KvtideError(f"{path} is a link to {path.readlink()}, where no model is; mend it, or give another path")
    repository, _, wanted = model.partition(":")
    if repository.lower().endswith(".gguf") and not wanted:  # a few repositories have such a name
        raise KvtideError(f"there is no file {model!r}; check the path, or for a repository add :QUANTIZATION")
    if wanted and os.path.isdir(repository):  # noqa: PTH112
        raise KvtideError(f"{repository!r} is a folder, and :{wanted} chooses only on the hub; give the file's path")
    try:
        if not wanted and (folder := _find_cached(repository, revision)):
            return _complete(repository, folder)
        if file := _find_cached_gguf(repository, revision, wanted or None):
            return file
        sizes = _list_files(repository, revision, _LISTING_SECONDS)
        if wanted or (not _has_safetensors(sizes) and find_models(sizes)):
            return _download_gguf(repository, revision, sizes, choose_model(repository, sizes, wanted or None))
        return _download(repository, revision, sizes)
    except KvtideError:
        raise
    except Exception as error:  # the hub's client lets through errors of transports that vary with its version
        raise KvtideError(_explain(error, model, revision)) from error


def settings_files(path: Path) -> list[Path]:
    """Those of a located model that are no weights."""
    needed = "config.json", INDEX_FILE, *_TOKENIZER_FILES
    names = _names_in(path) if path.is_dir() else []
    return [path / name for name in names if name in needed or _OPTIONAL_FILES.fullmatch(name)]


def _has_safetensors(names: Collection[str]) -> bool:
    return "config.json" in names and (SINGLE_FILE in names or INDEX_FILE in names)


def _names_in(folder: Path) -> list[str]:
    """Numbered parts often have a folder of their own."""
    paths = [*folder.glob("*"), *folder.glob("[!.]*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]  # noqa: PTH113


def _find_in(folder: Path) -> Path:
    if _has_safetensors(names := _names_in(folder)):
        return folder
    if not (found := find_models(names)):
        others = [name for name in names if name.lower().endswith(".gguf")]
        if others and "config.json" not in names:
            raise KvtideError(f"{folder} has no model, only what goes with one ({listed(others)}); download the model")
        return folder
    if len(found) > 1:
        raise KvtideError(f"{folder} has {len(found)} GGUF models; give the path of one of {listed(found)}")
    return read_gguf(folder / found[0]).path


def _snapshot(model: str, revision: str | None) -> Path:
    """Reads the cache's documented layout, because the client's own lookup imports its whole HTTP stack."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository, revision = Path(HF_HUB_CACHE) / f"models--{model.replace('/', '--')}", revision or "main"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if os.path.isfile(reference) else revision  # noqa: PTH113
    return repository / "snapshots" / commit


def _find_cached_gguf(model: str, revision: str | None, wanted: str | None) -> Path | None:
    from huggingface_hub.constants import HF_HUB_OFFLINE

    if not os.path.isdir(latest := _snapshot(model, revision)):  # noqa: PTH112
        return None
    # Fetching another quantization may have moved the branch on, away from the commit that has this one.
    others = sorted(latest.parent.glob("*"), key=os.path.getmtime, reverse=True) if wanted and not revision else []
    for folder in (latest, *others):
        try:
            names = read_json(_listing_path(folder))["files"]
        except KvtideError:  # another tool filled the cache, which does not tell what else the repository has
            names = _names_in(folder) if wanted or HF_HUB_OFFLINE else []
        found = find_models(names, wanted) if wanted or not _has_safetensors(names) else []
        if len(found) == 1 and all((folder / name).is_file() for name in part_names(found[0])):
            return folder / found[0]
    return None


def _find_cached(model: str, revision: str | None) -> Path | None:
    """A snapshot with all that no model in safetensors can do without."""
    folder = _snapshot(model, revision)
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


def _download(model: str, revision: str | None, sizes: dict[str, int | None]) -> Path:
    from huggingface_hub.hf_api import HfApi

    if not _has_safetensors(sizes):
        raise KvtideError(f"{model} has neither a GGUF model nor config.json with safetensors weights; choose another")
    config = Path(HfApi().hf_hub_download(model, "config.json", revision=revision))
    read_model(Fields(read_json(config), config))  # refuse an unsupported model before fetching gigabytes of it
    read_method(folder := config.parent)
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
        if not (folder / name).is_file():
            _announce(model, name, sizes[name])
        _fetch(model, folder, name)
    return folder


def _download_gguf(model: str, revision: str | None, sizes: dict[str, int | None], first: str) -> Path:
    from huggingface_hub.hf_api import HfApi

    names = part_names(first)
    if missing := [name for name in names if name not in sizes]:
        raise KvtideError(f"{model} lacks the part {missing[0]}; choose another quantization, revision or model")
    _check_header(model, revision, first)
    folder = _snapshot(model, revision)
    for name in names:
        if not (folder / name).is_file():
            _announce(model, name, sizes[name])
        path = Path(HfApi().hf_hub_download(model, name, revision=revision))
        folder = path.parents[name.count("/")]
        revision = folder.name
    _save_listing(folder, list(sizes))
    return folder / first


def _check_header(model: str, revision: str | None, name: str) -> None:
    """Refuses an unsupported architecture or tensor type before gigabytes of it are fetched."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url, start = hf_hub_url(model, name, revision=revision), b""
    headers = build_hf_headers() | {"Range": f"bytes=0-{_HEADER_BYTES - 1}"}
    with get_session().stream("GET", url, headers=headers, timeout=_LISTING_SECONDS, follow_redirects=True) as reply:
        hf_raise_for_status(reply)
        for chunk in reply.iter_bytes(_HEADER_BYTES // 8):
            if header := read_header(f"{model}/{name}", start := start + chunk):
                read_architecture(header, ARCHITECTURES)
            if header or len(start) >= _HEADER_BYTES:
                return


def _announce(model: str, name: str, size: int | None) -> None:
    """The client draws its bars only on a terminal, and a log should show why the start is slow too."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled

    if not are_progress_bars_disabled():
        told = f", {format_size(size)}" if size else ""  # a mirror may not tell
        print(f"Downloading {model}: {name}{told}", file=sys.stderr, flush=True)


def _explain(error: Exception, model: str, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the wrapper only says that something went wrong
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.HFValidationError):
        return (
            f"there is no folder or file {model!r}; give one, or a hub name such as owner/model or owner/model:Q4_K_M"
        )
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
