"""The heaviest request that each default limit allows, and some that are just beyond one."""

import random

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BODY_BYTES = 32 * 2**20 - 4096


def heavy_requests(vocab_size: int, context: int, seed: int = 0) -> dict[str, tuple[str, dict]]:
    """By name, each with its path."""
    rng = random.Random(seed)

    def tokens(count: int) -> list[int]:
        return [rng.randrange(300, vocab_size) for _ in range(count)]

    def chat(text: str, **fields: object) -> tuple[str, dict]:
        return CHAT, {"messages": [{"role": "user", "content": text}], **fields}

    endless = {"max_tokens": context // 4, "ignore_eos": True}
    many = {"prompt": [tokens(4) for _ in range(1000)], **endless}
    biases = dict.fromkeys(map(str, range(vocab_size)), 1)
    scored = {"echo": True, "logprobs": 20, "max_tokens": 0}
    words = " ".join(rng.choices(["tide", "moon", "salt", "rope", "fog"], k=min(2000, context // 2)))
    fields = {f"field{number}": {"type": "string"} for number in range(25_000)}
    bodies = {
        "1,000 prompts, a million stop ids": many | {"stop_token_ids": [1] * 990_000 + tokens(10)},
        "1,000 prompts, the longest salt": many | {"cache_salt": "s" * 4096},
        "1,000 prompts, a salt of 3 MB": many | {"cache_salt": "s" * 3_000_000},
        "1,000 prompts, 31 MB of stop strings": many | {"stop": [f"{number} " * 160_000 for number in range(64)]},
        "1,024 prompts of 2,000 words": {"prompt": [f"{number} {words}" for number in range(1024)], **endless},
        "The whole context": {"prompt": tokens(context - 1), "max_tokens": 1},
        "The whole context, scored": {"prompt": tokens(context - 1), **scored},
        "The whole context twice, n=128": {"prompt": [tokens(context - 9)] * 2, "n": 128, "repetition_penalty": 1.1},
        "Every token biased, n=42": {"prompt": "a", "n": 42, "logit_bias": biases, "presence_penalty": 1, **endless},
        "Every token biased, n=128": {"prompt": "a", "n": 128, "logit_bias": biases, **endless},
        "Echo, 20 logprobs, n=128": {"prompt": tokens(min(3000, context - 1)), "n": 128, **scored},
        "A stream nobody reads, n=128": {"prompt": "a", "n": 128, "logprobs": 20, "stream": True, **endless},
    }
    return {name: (COMPLETIONS, body) for name, body in bodies.items()} | {
        "8 million logprobs": chat("Hi", n=128, logprobs=True, top_logprobs=20, max_tokens=3000, ignore_eos=True),
        "A message of 32 MiB": chat("<|im_" * (BODY_BYTES // 5)),
        "A message of control tokens": chat("<|im_end|>" * (context // 8), max_tokens=1),
        "A schema of 25,000 fields": chat("Hi", n=128, guided_json={"type": "object", "properties": fields}),
        "Warming 1,024 prompts": ("/v1/cache/warm", {"prompt": [tokens(min(900, context)) for _ in range(1024)]}),
    }
