"""A training run: the model writes its text, the gates are fitted, then distilled. Each stage saves as it goes."""

import ctypes
import itertools
import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_128

from kvtide.lab.dms.distill import Distiller
from kvtide.lab.dms.examples import Examples
from kvtide.lab.dms.fit import Fitter, Start
from kvtide.lab.dms.frozen import FrozenModel
from kvtide.lab.dms.recipe import NUM_SINKS, Recipe
from kvtide.lab.files import check_output, model_files, read_tokens
from kvtide.lab.generation import write_documents
from kvtide.lab.prompts import writing_prompts
from kvtide.models import gates
from kvtide.models.checkpoints import hub
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.runtime import load
from kvtide.settings import Settings
from kvtide.support import artifacts, host
from kvtide.support.artifacts import Artifact
from kvtide.support.errors import KvtideError
from kvtide.text.tokenizer import Tokenizer

Tensors = dict[str, NDArray[np.float32]]

_KIND = "training"
_VERSION = 1
_CHECKPOINT_SECONDS = 60
_DOCUMENTS_AT_ONCE = 16
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


@dataclass(frozen=True, kw_only=True)
class Job:
    settings: Settings  # the model, its revision, the device and the threads
    recipe: Recipe
    texts: tuple[Path, ...] = ()
    output: Path | None = None


class Progress:
    """What a run has finished, in a folder named for all that decides it: only the same command resumes it."""

    def __init__(self, identity: object) -> None:
        self._digest = xxh3_128(json.dumps(identity).encode()).hexdigest()
        self.folder = artifacts.home() / _KIND / self._digest
        self._saved_at = monotonic()

    @property
    def is_due(self) -> bool:
        return monotonic() - self._saved_at >= _CHECKPOINT_SECONDS

    def read(self, stage: str) -> Tensors | None:
        path = self.folder / f"{stage}.safetensors"
        try:
            return dict(Artifact.read(path, _KIND, _VERSION).tensors) if path.exists() else None
        except KvtideError as error:
            raise KvtideError(f"cannot resume ({error}); delete that file to repeat its stage") from error

    def write(self, stage: str, tensors: Mapping[str, NDArray[np.generic]]) -> None:
        Artifact(_KIND, _VERSION, self._digest, tensors).write(self.folder / f"{stage}.safetensors")
        self._saved_at = monotonic()


def train(job: Job, say: Callable[[str], None]) -> Path:
    """Return where the gates were written."""
    recipe, folder = job.recipe, hub.locate(job.settings.model, job.settings.revision)
    config, checkpoint, tokenizer = ModelConfig.read(folder), Checkpoint(folder), Tokenizer(folder)
    config = replace(config, served_positions=recipe.context)  # the gates are for the first group at this length
    _check(job, config)
    device, dtype = _choose_device(job.settings.device)
    text = read_tokens(job.texts, tokenizer, at_least=recipe.context) if job.texts else []
    fingerprint = gates.fingerprint(config, checkpoint)
    output = check_output(
        job.output or artifacts.default_path(gates.KIND, fingerprint), [*job.texts, *model_files(job.settings)]
    )
    deciding = asdict(recipe)
    if len(recipe.spans) == 1:  # any span that covers the example gives the same run
        del deciding["span"]
    progress = Progress([fingerprint, deciding, text])
    doing = "Going on with a stopped run" if progress.folder.exists() else "Training"
    say(f"{doing} on {device} in {str(dtype).removeprefix('torch.')}. If it is stopped, the same command resumes it.")
    if output.exists():
        say(f"This will replace {output}. Compacted state that was stored with it will no longer be found.")

    examples = Examples(tokenizer, _documents(job, progress, say), text, recipe)
    torch.set_num_threads(job.settings.threads or host.usable_threads())
    _tune_process()
    try:
        model = FrozenModel(config, checkpoint, device, dtype)
        distiller = Distiller(model, _start(model, examples, recipe, progress, say), recipe)
        _distill(distiller, examples, job, progress, say)
        notes = {"recipe": json.dumps({**asdict(recipe), "text": [path.name for path in job.texts]})}
        distiller.export(fingerprint, notes).write(output)
    except torch.OutOfMemoryError as error:
        raise KvtideError(
            f"{device} is out of memory; lower --span or --context, or choose another --device"
        ) from error
    shutil.rmtree(progress.folder, ignore_errors=True)
    return output


def _check(job: Job, config: ModelConfig) -> None:
    recipe = job.recipe
    if not (recipe.documents or job.texts):
        raise KvtideError("there is nothing to train on; give --text, or --documents above 0")
    if recipe.context > config.max_positions:
        raise KvtideError(f"--context is {recipe.context:,} but the model's is {config.max_positions:,}; lower it")
    if recipe.context / recipe.ratio <= recipe.window + NUM_SINKS or recipe.context // 2 <= recipe.window + NUM_SINKS:
        raise KvtideError(
            f"one row in {recipe.ratio:g} of {recipe.context:,} leaves the gates too little beside the {NUM_SINKS} "
            f"first rows and the window of {recipe.window}; raise --context, or lower --ratio or --window"
        )
    if (window := min(mixer.window or recipe.context for mixer in config.groups[0].mixers)) < recipe.context:
        raise KvtideError(
            f"the layers that dms would thin out have a sliding window of {window:,} tokens, beyond which it cannot "
            "drop rows; lower --context to that"
        )


def _tune_process() -> None:
    # The weights of dropped rows are denormal, which halves the speed of a softmax. New threads inherit this.
    torch.set_flush_denormal(True)
    # glibc returns large tensors to the system, and faulting them in again takes a fifth of each step.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _choose_device(name: str | None) -> tuple[torch.device, torch.dtype]:
    """bfloat16 where the hardware has it: emulated, it is slower than float32."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for some missing device
        reason = str(error).partition("\n")[0][:200]
        raise KvtideError(f"torch cannot use --device {name} ({reason}); try --device cpu") from error
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return device, torch.bfloat16 if has_bfloat16 else torch.float32


def _documents(job: Job, progress: Progress, say: Callable[[str], None]) -> list[list[int]]:
    recipe, saved = job.recipe, progress.read("documents")
    count = min(recipe.documents, recipe.num_examples)  # no more than will be read
    documents: list[list[int]] = saved["tokens"].astype(int).tolist() if saved else []
    if len(documents) >= count:
        return documents
    say(f"The model writes {count - len(documents)} documents of {recipe.context:,} tokens")
    settings = Settings(**job.settings.model_dump(include={"model", "revision", "device", "threads"}))
    done = itertools.count(len(documents) + 1)
    with closing(load(settings)) as runtime:
        prompts = writing_prompts(runtime, count, recipe.seed, shuffle=True)
        for first in range(len(documents), count, _DOCUMENTS_AT_ONCE):
            some, seed = prompts[first : first + _DOCUMENTS_AT_ONCE], recipe.seed + first
            documents += write_documents(
                runtime, some, recipe.context, seed, lambda: say(f"document {next(done)}/{count}")
            )
            progress.write("documents", {"tokens": np.array(documents, np.int32)})
    return documents


def _start(
    model: FrozenModel, examples: Examples, recipe: Recipe, progress: Progress, say: Callable[[str], None]
) -> Start:
    def read(stage: str) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(array, device=model.device) for name, array in (progress.read(stage) or {}).items()}

    def write(stage: str, tensors: Mapping[str, torch.Tensor]) -> None:
        progress.write(stage, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})

    if saved := read("start"):
        return Start(**{"decay": saved["bias"][:, 0] * 0} | saved)
    fitter = Fitter(model, recipe)
    fitter.state |= read("fit")
    for index in range(fitter.num_examples, recipe.fit_steps):
        say(f"fit {index + 1}/{recipe.fit_steps}")
        fitter.add(examples[index])
        if progress.is_due:
            write("fit", fitter.state)
    start = fitter.solve()
    write("start", start._asdict())
    return start


def _distill(
    distiller: Distiller, examples: Examples, job: Job, progress: Progress, say: Callable[[str], None]
) -> None:
    recipe, first = job.recipe, 0
    if saved := progress.read("state"):
        distiller.restore(saved)
        first = int(saved["done"].item())
        say(f"Resuming after step {first}")
    began = monotonic()
    for index in range(first, recipe.steps):
        ratio, divergence = distiller.step(index, examples[recipe.example_of(index)])
        done, now = index + 1, monotonic()
        if progress.is_due or done == recipe.steps:
            progress.write("state", {**distiller.save(), "done": np.array([done], np.int32)})
        minutes = (now - began) / (done - first) * (recipe.steps - done) / 60
        say(f"step {done}/{recipe.steps}: KL {divergence:.4f} at {ratio:.1f}x, {minutes:.0f} min left")
