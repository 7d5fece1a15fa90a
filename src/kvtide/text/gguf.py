"""A tokenizer from a GGUF file, made to act as the tokenizer.json that the file was converted from."""

import re
from collections import Counter
from enum import IntEnum
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models, normalizers, processors

from kvtide.models.checkpoints.gguf.file import Strings, read_gguf
from kvtide.support.errors import KvtideError
from kvtide.text.byte_level import WORD_RULES, WordRules, cut_words
from kvtide.text.sentencepiece import PREPEND_SCHEMES, SPACE, derive_merges, mark_words


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_REMEDY = "use another GGUF file of the model, or its safetensors"
_BAD_MERGES = "its merges are not pairs of its tokens"
# By transformers' names, which templates use. "seperator" is the format's spelling.
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_MARKUP = re.compile(r"<[^<>\s]*\w[^<>\s]*>|\[/?\w+\]")

# The converter leaves out generation_config.json, which lists these as the ends of a text or of a turn.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("[EOS]", "[EOT]"),  # Kimi
    "<\uff5cend▁of▁sentence\uff5c>",  # DeepSeek
)
# The converter takes these out of the control tokens, so that llama.cpp prints them.
_GEMMA4_CONTROLS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')


class GgufVocabulary:
    """It holds every token as a Python string, so drop it once the tokenizer is built."""

    def __init__(self, path: Path) -> None:
        file = read_gguf(path)
        self._path, self._metadata = file.path, file.metadata
        self._model = self._get("ggml.model", str, "none")
        stored = self._get("ggml.tokens", Strings, None)
        if self._model in ("none", "no_vocab") or not stored:
            raise KvtideError(f"{self._path} has no vocabulary; {_REMEDY}")
        if self._model not in ("gpt2", "llama", "gemma4"):
            raise self._unsupported("tokenizer", self._model)
        self._tokens: list[str] = [text or f"[PAD{at}]" for at, text in enumerate(stored.read())]
        self._types = self._numbers("token_type", _Type.NORMAL).copy()
        self.padding = self._find_padding()
        self._space_runs = self._restore_space_runs()
        self._ids = self._number_tokens()
        embedding = file.tensors.get("token_embd.weight")
        if embedding and not self.padding.issuperset(range(embedding.shape[0], len(self._tokens))):
            raise self._damaged(f"it has {len(self._tokens):,} tokens, and embeddings for {embedding.shape[0]:,}")
        self.named_tokens = {f"{name}_token": text for name, key in _NAMED.items() if (text := self._token(key))}
        self.end_tokens = self._ends()

    def template(self, name: str) -> str | None:
        source: str | None = self._get("chat_template" if name == "default" else f"chat_template.{name}", str, None)
        return source

    def build(self) -> tokenizers.Tokenizer:
        if self._model == "gpt2":
            rules = self._word_rules()
            tokenizer = self._bpe(self._stored_merges(), ignore_merges=rules.ignore_merges)
            cut_words(tokenizer, rules.patterns)
        else:
            rules = WordRules((), adds_bos=True)
            merges = self._derived_merges() if self._model == "llama" else self._stored_merges()
            tokenizer = self._bpe(merges, unk_token=self._token("unknown"), fuse_unk=True, byte_fallback=True)
            mark_words(tokenizer, self._prepend_scheme())
        if self._get("ggml.normalizer.nfc", bool, rules.nfc):
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens(self._added_tokens())
        # Early files of Gemma 4 say that it takes no BOS, without which it writes nonsense.
        before = self._added_id("bos", rules.adds_bos, always=self._model == "gemma4")
        after = self._added_id("eos", False)
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after], special_tokens=[*before.items(), *after.items()]
        )
        return tokenizer

    def _find_padding(self) -> frozenset[int]:
        """The converter's names for ids without a token, which older files give any type.

        They stay in the vocabulary: with a gap in it, the library would give a new token an id that is taken.
        """
        padding = [at for at, text in enumerate(self._tokens) if text.startswith("[PAD") and text == f"[PAD{at}]"]
        self._types[padding] = _Type.UNUSED
        return frozenset(padding)

    def _restore_space_runs(self) -> list[int]:
        """The converter writes SentencePiece's user-defined pieces with real spaces."""
        defined = np.flatnonzero(self._types == _Type.USER_DEFINED).tolist() if self._model != "gpt2" else []
        runs = [at for at in defined if not self._tokens[at].strip(" " + SPACE)]
        for at in runs:
            self._tokens[at] = SPACE * len(self._tokens[at])
        return runs

    def _number_tokens(self) -> dict[str, int]:
        ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        if len(ids) < len(self._tokens):
            raise self._damaged(f"the token {Counter(self._tokens).most_common(1)[0][0]!r:.80} is repeated")
        return ids

    def _word_rules(self) -> WordRules:
        name = self._get("ggml.pre", str, "default")
        if name == "default":
            raise KvtideError(f"{self._path} does not name its pre-tokenizer; {_REMEDY}")
        if name not in WORD_RULES:
            raise self._unsupported("pre-tokenizer", name)
        return WORD_RULES[name]

    def _prepend_scheme(self) -> str:
        if not self._get("ggml.add_space_prefix", bool, self._model == "llama"):
            return "never"
        scheme: str = self._get("ggml.metaspace.prepend_scheme", str, "first")
        if scheme not in PREPEND_SCHEMES:
            raise self._unsupported("prepend scheme", scheme)
        return scheme

    def _stored_merges(self) -> list[Any]:
        if (stored := self._get("ggml.merges", Strings, None)) is None:
            raise self._damaged("it has no merges")
        merges: list[Any] = stored.read()
        if _most_bytes(merges) > _most_bytes(self._tokens) + len(" "):  # the library would panic
            raise self._damaged(_BAD_MERGES)
        for at, merge in enumerate(merges):  # in place, so that the halves reuse the memory
            merges[at] = tuple(merge.split(" "))
        return merges

    def _derived_merges(self) -> list[tuple[str, str]]:
        scores = self._numbers("scores", 0).astype(np.float64)
        merged = self._types == _Type.NORMAL
        if len(np.unique(scores[merged])) == 1:
            # Converted without tokenizer.model. Ids follow the scores, but Llama and Mistral join spaces last.
            is_run = np.array([not text.strip(SPACE) for text in self._tokens])
            scores = np.where(is_run, -np.inf, -np.arange(len(scores)))
        # SentencePiece finds user-defined pieces before any other. No added token does that for spaces.
        scores[self._space_runs], merged[self._space_runs] = np.inf, True
        return derive_merges(list(compress(self._tokens, merged)), scores[merged])

    def _bpe(self, merges: list[Any], **options: Any) -> tokenizers.Tokenizer:
        try:
            return tokenizers.Tokenizer(models.BPE(self._ids, merges, **options))
        except Exception as error:  # the library raises nothing narrower
            raise self._damaged(_BAD_MERGES) from error

    def _added_tokens(self) -> list[tokenizers.AddedToken]:
        def of_type(*types: _Type) -> set[str]:
            return {self._tokens[at] for at in np.flatnonzero(np.isin(self._types, types))}

        # Converters miss some types. But an id from config.json may be a default that falls on an ordinary token.
        named = filter(_MARKUP.fullmatch, (*self.named_tokens.values(), *self.end_tokens))
        special, plain = of_type(_Type.CONTROL, _Type.UNKNOWN).union(named), of_type(_Type.USER_DEFINED)
        if self._model == "gemma4":
            special.update(_GEMMA4_CONTROLS)
        if self._model == "llama":
            # A piece like [INST] is user-defined, and no merge makes it. It may show only by its score, or its use.
            unscored = np.flatnonzero((self._numbers("scores", 0) == 0) & (self._types == _Type.NORMAL))
            plain.update(filter(_MARKUP.fullmatch, map(self._tokens.__getitem__, unscored)))
            plain.update(_MARKUP.findall(self.template("default") or ""))
        texts = sorted(filter(self._ids.__contains__, special | plain), key=self._ids.__getitem__)
        return [tokenizers.AddedToken(text, special=text in special, normalized=False) for text in texts]

    def _ends(self) -> set[str]:
        ends = {text for text in _ENDS if text in self._ids}
        if "<|return|>" in ends:  # in gpt-oss's format, <|end|> closes the reasoning, and the answer follows
            ends.discard("<|end|>")
        if "</s>" in self._ids and self._types[self._ids["</s>"]] == _Type.CONTROL:  # to Gemma and Qwen it is HTML
            ends.add("</s>")
        return ends.union(filter(None, map(self._token, ("eos", "eot", "eom"))))

    def _added_id(self, name: str, default: bool, always: bool = False) -> dict[str, int]:
        text = self._token(name)
        return (
            {name: self._ids[text]} if text and (always or self._get(f"ggml.add_{name}_token", bool, default)) else {}
        )

    def _token(self, name: str) -> str | None:
        """Files write "none" as an id past the end, which llama.cpp ignores too."""
        at = self._get(f"ggml.{name}_token_id", int, _SENTENCEPIECE_IDS.get(name, -1) if self._model == "llama" else -1)
        return self._tokens[at] if 0 <= at < len(self._tokens) and at not in self.padding else None

    def _numbers(self, key: str, default: int) -> np.ndarray:
        values: np.ndarray = self._get(f"ggml.{key}", np.ndarray, np.full(len(self._tokens), default, np.int8))
        if len(values) != len(self._tokens):
            raise self._damaged(f"it has {len(self._tokens):,} tokens, and {len(values):,} entries in {key}")
        return values

    def _get(self, key: str, kind: type, default: object) -> Any:
        value = self._metadata.get(f"tokenizer.{key}")
        if value is not None and type(value) is not kind:
            raise self._damaged(f"tokenizer.{key} has the wrong type")
        return default if value is None else value

    def _damaged(self, cause: str) -> KvtideError:
        return KvtideError(f"{self._path} has a damaged vocabulary ({cause}); {_REMEDY}")

    def _unsupported(self, what: str, name: str) -> KvtideError:
        return KvtideError(
            f"{self._path} has the {what} {name!r:.80}, which is not supported; "
            "use the model's safetensors, which come with a tokenizer.json"
        )


def _most_bytes(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)
