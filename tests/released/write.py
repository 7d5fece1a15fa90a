"""Wrote stored/, with release 0.1.0. See README.md before running it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from cases import API_KEY, CALIBRATED, CASES, COMPLETION, GATED, SHAPE, STORED, answer, make_model
from kvtide.kv.transfers import pace
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvtide.cli.main import app

QKV = ("q_proj", "k_proj", "v_proj")
MATRICES = {
    **{f"self_attn.{name}": (rows, 32) for name, rows in zip(QKV, (64, 32, 32), strict=True)},
    "self_attn.o_proj": (32, 64),
    **{f"mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")},
}
BIASED = {"biases": 7, "qkv-biases": 3, "norms-biases": 4}  # so many of the first matrices have a bias
PROSE = STORED.parents[1] / "prose.txt"


def write_weights(kind, random):
    shapes = {"model.embed_tokens.weight": (SHAPE["vocab_size"], 32), "model.norm.weight": (32,)}
    if kind == "untied":
        shapes["lm_head.weight"] = (SHAPE["vocab_size"], 32)
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.{name}_layernorm.weight": (32,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.{name}.weight": shape for name, shape in MATRICES.items()}
        shapes |= {f"{layer}.{name}.bias": MATRICES[name][:1] for name in list(MATRICES)[: BIASED.get(kind, 0)]}
        shapes |= {f"{layer}.self_attn.{name}_norm.weight": (16,) for name in "qk" if "norms" in kind}
    tensors = {
        name: random.normal("norm" in name, shape[1] ** -0.5 if shape[1:] else 0.3, shape).astype(np.float16)
        for name, shape in shapes.items()
    }
    save_file(tensors, STORED / "weights" / f"{kind}.safetensors")


def write_tokenizer():
    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(words[:3])
    tokenizer.save(str(STORED / "tokenizer.json"), pretty=False)


def kvtide(*arguments):
    app([str(argument) for argument in arguments], standalone_mode=False)


@contextmanager
def serving():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "kvtide", "serve", "--config", STORED / "serve.yaml", "--port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def main(work):
    os.chdir(work)
    os.environ["KVTIDE_HOME"] = str(STORED / "home")
    pace._INSTANT = pace._MIN_PATIENCE = 60  # or so small a model is computed sooner than loaded
    (STORED / "weights").mkdir()
    for seed, kind in enumerate(("plain", "untied", "norms", *BIASED)):
        write_weights(kind, np.random.default_rng(seed))
    write_tokenizer()
    for model in CALIBRATED:
        kvtide("calibrate", make_model(work, model), "--text", PROSE, "--tokens", 2048, "--threads", 1)
    for model in GATED:
        recipe = ["--documents", 0, "--context", 256, "--fit-steps", 2, "--steps", 1, "--threads", 1]
        kvtide("train-dms", make_model(work, model), "--text", PROSE, *recipe)
    answers = {}
    for case in CASES:
        answer(case, work)
        cached, logprobs = answer(case, work)
        answers[case] = cached, {token: round(logprob, 4) for token, logprob in list(logprobs.items())[:5]}
    lines = ",\n".join(f"{json.dumps(case)}: {json.dumps(found)}" for case, found in answers.items())
    (STORED / "answers.json").write_text(f"{{\n{lines}\n}}\n")
    with serving() as url:
        headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
        urllib.request.urlopen(
            urllib.request.Request(f"{url}/v1/completions", json.dumps(COMPLETION).encode(), headers)
        )
    shutil.copytree("tier", STORED / "tier")
    with serving() as url:
        bench = ["bench", "--url", url, "--api-key", API_KEY, "--vocab-size", 259, "--label", "released"]
        kvtide(*bench, "solo", "prefill", "--scale", 0.05, "--json", STORED / "workloads.json")
        lengths = ["--input-length", 8, "--output-length", 4, "--limit", 3]
        kvtide(*bench, "--rate", "20,40", *lengths, "--json", STORED / "rates.json")
    kvtide("tune", "llama", "--memory", "1GiB", "--context", 512, "--output", "tuned.yaml")
    (STORED / "tuned.yaml").write_text(Path("tuned.yaml").read_text().replace(f"{work}/", ""))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
