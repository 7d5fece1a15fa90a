"""How byte-level BPE cuts a text into words. A GGUF file gives only a name for it, in `tokenizer.ggml.pre`."""

from typing import NamedTuple

import tokenizers
from tokenizers import decoders, pre_tokenizers


class WordRules(NamedTuple):
    """As in the tokenizer.json of the models that bear the name, where that differs from llama.cpp."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    nfc: bool = False
    adds_bos: bool = False  # if the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _cased_words(ending: str = "", only: str = "") -> str:
    """A capital after a small letter begins a new one."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _either(*patterns: str) -> str:
    return "|".join((*patterns, _SPACES))


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = _either(_CONTRACTION, _LEAD + r"\p{L}+", _THREE_DIGITS, _SYMBOLS)
_GPT4O = _either(_cased_words(_CONTRACTION + "?"), _THREE_DIGITS, _SYMBOLS_AND_SLASHES)
_QWEN2 = _either(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SYMBOLS)
_QWEN35 = _either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_SEED = _either(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+")
_TEKKEN = _either(_cased_words(), _DIGIT, _SYMBOLS_AND_SLASHES)
_TEKKEN_THOUSANDS = _either(_cased_words(), r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}", _SYMBOLS_AND_SLASHES)
_KIMI = _either(r"\p{Han}+", _cased_words(_CONTRACTION + "?", r"&&[^\p{Han}]"), _THREE_DIGITS, _SYMBOLS)

_EASTERN = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{1dfff}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _EASTERN,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    _either(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*"),
)

_RULES = {
    # Granite 3 is "refact", whose digits llama.cpp sets apart first. Its tokenizer.json does not.
    "gpt-2 phi-2 refact granite-docling gigachat mellum a.x-4.0 trillion": WordRules((_GPT2,)),
    "smollm starcoder": WordRules((_DIGIT, _GPT2)),
    "dbrx": WordRules((_GPT4,)),  # Granite 4
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": WordRules((_GPT4,), ignore_merges=True, adds_bos=True),
    "smaug-bpe glm4 glm5 chatglm-bpe": WordRules((_GPT4,), ignore_merges=True),  # the first is also SmolLM3
    "gpt-4o llama4 kanana2": WordRules((_GPT4O,), ignore_merges=True),  # gpt-oss
    "qwen2 deepseek-r1-qwen": WordRules((_QWEN2,), nfc=True),
    "megrez": WordRules((_QWEN2,)),
    "qwen35": WordRules((_QWEN35,), nfc=True),
    "seed-coder": WordRules((_SEED,)),
    "tekken pixtral": WordRules((_TEKKEN,), ignore_merges=True, adds_bos=True),  # Mistral and Nemotron
    "tekken-num3": WordRules((_TEKKEN_THOUSANDS,), ignore_merges=True, adds_bos=True),
    "kimi-k2": WordRules((_KIMI,), ignore_merges=True),
    "deepseek-coder": WordRules(_DEEPSEEK_CODER),
    "deepseek-llm": WordRules(_DEEPSEEK_LLM),
    "deepseek-v3 joyai-llm": WordRules(_DEEPSEEK_V3),
}
WORD_RULES = {name: rules for names, rules in _RULES.items() for name in names.split()}


def cut_words(tokenizer: tokenizers.Tokenizer, patterns: tuple[str, ...]) -> None:
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_letters])
    tokenizer.decoder = decoders.ByteLevel()
