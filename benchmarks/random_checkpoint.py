"""Write a checkpoint with random weights, to time a model's shape without its real weights.

usage: python benchmarks/random_checkpoint.py CONFIG.json FOLDER [--tokenizer MODEL]
The tokenizer is another model's, filled up with made-up words to the config's vocabulary. Needs transformers.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

NUMBERS = 4_194_301  # drawing every weight would take minutes; this is a prime, so that rows do not repeat


def write_weights(config, folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    numbers = (0.02 * torch.randn(2 * NUMBERS)).bfloat16()
    for name, tensor in model.state_dict().items():
        start = int(torch.randint(NUMBERS, ()))
        for part in tensor.view(-1).split(NUMBERS):
            part.copy_(numbers[start : start + len(part)])
        if name.endswith("A_log"):  # or recurrent state would forget within a token, and a wrong one go unseen
            tensor -= torch.linspace(1, 6, len(tensor))
        elif tensor.ndim == 1:  # mostly gains, which would otherwise let the activations vanish
            tensor += 1
    model.save_pretrained(folder)


def write_tokenizer(source, size, folder):
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {f"word{number}": number for number in range(len(vocabulary), size)}
    path.write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name")
    args = parser.parse_args()
    config = AutoConfig.from_pretrained(args.config)
    write_weights(config, args.folder)
    write_tokenizer(args.tokenizer, config.get_text_config().vocab_size, args.folder)
