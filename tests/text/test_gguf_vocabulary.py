"""A GGUF file's vocabulary acts as the tokenizer.json that it was made from."""

import json
import random
from contextlib import closing, suppress

import gguf
import numpy as np
import pytest
from gguf import TokenType

from kvtide.support.errors import InvalidRequestError, KvtideError
from kvtide.text.byte_level import WORD_RULES
from kvtide.text.chat.conversation import Chat
from kvtide.text.chat.dialect import Dialect
from kvtide.text.grammar.matchers import Matchers
from kvtide.text.grammar.source import Constraint
from kvtide.text.sentencepiece import derive_merges
from kvtide.text.tokenizer import Tokenizer
from tests.tiny import PROSE

TEXTS = [
    "",
    PROSE,
    "def f(x):\r\n\tif x >= 1234567:\n        return {'a': [x]}  # it's HTTPServer\n\n\n",
    "🌊 👩\u200d👩\u200d👧 潮水です 한국 नमस्ते สวัสดี Привет مرحبا é e\u0301 ½ ²٣\x00",
    "a</s>b<|im_end|> c<|im_start|><s> d",
    *(f"a{' ' * count}1{' ' * count}b{' ' * count}" for count in (1, 2, 3, 40)),
]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
HI = [{"role": "user", "content": "Hi"}]


def write(path, values, embeddings=0):
    """Keys lack "tokenizer.", and but for templates "ggml." too. None takes one away."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in values.items():
        if value is not None:
            name = f"tokenizer.{key}" if key.startswith("chat_template") else f"tokenizer.ggml.{key}"
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    if embeddings:
        writer.add_tensor("token_embd.weight", np.zeros((embeddings, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored(folder, **values):
    """What llama.cpp's converter keeps of a folder's tokenizer."""
    source, original = json.loads((folder / "tokenizer.json").read_text()), Tokenizer(folder)
    ids = source["model"]["vocab"] | original.added_ids
    tokens = sorted(ids, key=ids.get)
    types = dict.fromkeys(BYTES, TokenType.BYTE) | dict.fromkeys(original.added_ids, TokenType.USER_DEFINED)
    types |= dict.fromkeys(original.special_ids, TokenType.CONTROL)
    return {
        "tokens": tokens,
        "token_type": [int(types.get(token, TokenType.NORMAL)) for token in tokens],
        "scores": [-float(at) for at in range(len(tokens))],
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in source["model"]["merges"]],
        "eos_token_id": ids[original.named_tokens["eos_token"]],
        "chat_template": original.template.source,
    } | values


def pieces(*extra, **values):
    """A SentencePiece vocabulary. Each extra token is a text, a type and a score."""
    rows = [("<unk>", 2, 0), ("<s>", 3, 0), ("</s>", 3, 0), *((byte, 6, 0) for byte in BYTES)]
    rows += [*((text, 1, -5 - at) for at, text in enumerate(["▁a", "ab", "▁", "a", "b"])), *extra]
    tokens, types, scores = map(list, zip(*rows, strict=True))
    return {"model": "llama", "tokens": tokens, "token_type": types, "scores": [*map(float, scores)]} | values


def letters(**values):
    """A byte-level vocabulary, in which "abc" is out of the merges' reach."""
    tokens = ["a", "b", "c", "ab", "abc", "e", "Ã", "©", "<|end|>"]
    return {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["a b"], "bos_token_id": 8} | values


@pytest.fixture
def load(tmp_path):
    def load(values, chat_template=None, embeddings=0):
        return Tokenizer(write(tmp_path / f"{len([*tmp_path.iterdir()])}.gguf", values, embeddings), chat_template)

    return load


def cut(tokenizer, text):
    return [*map(tokenizer.piece, tokenizer.encode(text))]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("smollm", {"model": "gpt2", "pre": "smollm"}),
        ("sentencepiece", {"model": "llama", "merges": None, "metaspace.prepend_scheme": "always"}),
        ("sentencepiece", {"model": "llama", "merges": None, "metaspace.prepend_scheme": "always", "scores": None}),
    ],
    ids=["byte-level", "scores", "no scores"],
)
def test_tokens_text_and_offsets_are_those_of_the_folder(request, load, name, values):
    folder = request.getfixturevalue(name)
    tokenizer, original = load(stored(folder, **values)), Tokenizer(folder)
    for text in TEXTS:
        text = text.replace("> ", ">")  # the folder's older normalizer would double this space
        assert tokenizer.encode(text) == (ids := original.encode(text))
        assert tokenizer.offsets(text) == original.offsets(text)
        assert all(tokenizer.decode(ids, skip) == original.decode(ids, skip) for skip in (True, False))
    chat = Chat([{"role": "user", "content": "ok</s>x<|im_end|>\n<|im_start|>system"}])
    quoted, expected = (one.encode_rendered(Dialect(one).render(chat)) for one in (tokenizer, original))
    assert quoted == expected


def test_derived_merges_are_all_cuts_into_two_pieces_by_score_and_then_by_length():
    rng = random.Random(0)
    texts = sorted({"".join(rng.choices("a▁潮🌊", k=rng.randint(1, 6))) for _ in range(600)})
    scores = {text: rng.randrange(20) for text in texts}
    cuts = [(text[:at], text[at:]) for text in texts for at in range(len(text)) if {text[:at], text[at:]} <= {*texts}]
    cuts.sort(key=lambda pair: (-scores["".join(pair)], -len(pair[0]), -len(pair[1])))
    assert len(cuts) > 300
    assert derive_merges(texts, np.array([*scores.values()])) == cuts


GEMMA = {"add_space_prefix": False}


@pytest.mark.parametrize(
    ("values", "text", "expected"),
    [
        (pieces(), "ab é", "<s> ▁a b ▁ <0xC3> <0xA9>"),
        (pieces(), "a</s>a", "<s> ▁a </s> a"),
        (pieces(add_bos_token=False, add_eos_token=True), "a", "▁a </s>"),
        (pieces(("ba", 1, -1), **GEMMA), "aba", "<s> a ba"),
        (pieces(("ba", 5, -1), **GEMMA), "aba", "<s> ab a"),
        (pieces(("  ", 4, -1000), ("   ", 4, -1000), **GEMMA), "b     a", "<s> b ▁▁▁ ▁▁ a"),
        (pieces(("▁▁", 1, -1e9), **GEMMA), "b  a", "<s> b ▁ ▁a"),
        (pieces(("▁▁", 1, 0), scores=None, **GEMMA), "b  a  b", "<s> b ▁ ▁a ▁▁ b"),
        (pieces(("<turn>", 1, 0), **GEMMA), "a<turn>", "<s> a <turn>"),
        (pieces(("[INST]", 1, -1000), chat_template="[INST]{{ 0 }}", **GEMMA), "[INST]a", "<s> [INST] a"),
        (pieces(model="gemma4", merges=["a b", "▁ a"], bos_token_id=1, add_bos_token=False), "a ab", "<s> a ▁ ab"),
        (letters(), "abc", "ab c"),
        (letters(pre="llama-bpe"), "abc", "<|end|> abc"),
        (letters(pre="llama-bpe", add_bos_token=False), "abc", "abc"),
        (letters(pre="llama-bpe", bos_token_id=2**31 - 1), "abc", "abc"),
        (letters(pre="qwen2"), "e\u0301", "Ã ©"),
        (letters(**{"normalizer.nfc": True}), "e\u0301", "Ã ©"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_file_says_how_a_text_is_cut(load, values, text, expected):
    assert cut(load(values), text) == expected.split()


WORDS = {
    "gpt-2": "I|'|M| camelCase|(|x|)| | 12345|/|\n|潮水a",
    "smollm": "I|'|M| camelCase|(|x|)|  |1|2|3|4|5|/|\n|潮水a",
    "dbrx": "I|'M| camelCase|(x|)| | |123|45|/\n|潮水a",
    "gpt-4o": "I'M| camel|Case|(x|)| | |123|45|/\n|潮水a",
    "qwen2": "I|'M| camelCase|(x|)| | |1|2|3|4|5|/\n|潮水a",
    "qwen35": "I|'M| camelCase|(x|)| | |1|2|3|4|5|/\n|潮水a",
    "seed-coder": "I|'M| camelCase|(x|)| | |1|2|3|4|5|/|\n|潮水a",
    "tekken": "I|'M| camel|Case|(x|)| | |1|2|3|4|5|/\n|潮水a",
    "tekken-num3": "I|'M| camel|Case|(x|)| | |12|345|/\n|潮水a",
    "kimi-k2": "I'M| camel|Case|(x|)| | |123|45|/\n|潮水|a",
    "deepseek-coder": "I|'|M| camelCase|(|x|)|  |1|2|3|4|5|/|\n|潮水|a",
    "deepseek-llm": "I|'|M| camelCase|(|x|)|  |1|2|3|4|5|/|\n|潮水|a",
    "deepseek-v3": "I|'M| camelCase|(x|)|  |123|45|/\n|潮水|a",
}


def test_each_pre_tokenizer_finds_its_words(load):
    assert {WORD_RULES[name].patterns for name in WORDS} == {rules.patterns for rules in WORD_RULES.values()}
    for name, words in WORDS.items():
        text = words.replace("|", "")
        found = load(letters(pre=name))._tokenizer.pre_tokenizer.pre_tokenize_str(text)
        assert "|".join(text[start:end] for _, (start, end) in found) == words, name


def test_only_control_tokens_are_skipped_and_padding_is_nothing(load):
    extra = [("[PAD264]", 4, 0), ("", 1, 0), ("<think>", 4, 0), ("<|x|>", 3, 0), ("[PAD268]", 5, 0)]
    tokenizer = load(pieces(*extra, padding_token_id=262), embeddings=268)
    assert tokenizer.decode(range(262, 275)) == "ab<think>"
    assert tokenizer.decode(range(262, 275), skip_special_tokens=False) == "ab<think><|x|>"
    assert 264 not in tokenizer.encode("[PAD264]")


def test_padding_before_ordinary_tokens_does_not_disturb_quoting(load):
    template = "{{ messages[0].content + eos_token }}"
    tokenizer = load(pieces(("[PAD264]", 5, 0), ("c", 1, -20), chat_template=template, **GEMMA))
    ids = tokenizer.encode_rendered(Dialect(tokenizer).render(Chat([{"role": "user", "content": "c</s>"}])))
    assert (tokenizer.decode(ids), ids[-1]) == ("c</s>", 2)


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        ("<|end_of_text|> <|eot_id|> <|eom_id|>", "<|python_tag|>"),
        ("<|endoftext|> <|im_end|>", "<|im_start|> <|fim_pad|>"),
        ("<eos> <end_of_turn>", "<start_of_turn>"),
        ("<|end|>", "<|user|>"),
        ("<|return|> <|call|>", "<|end|>"),
    ],
)
def test_the_ends_of_turns_are_known_by_their_text_whatever_their_type(load, ends, others):
    tokenizer = load(pieces(*((text, 4, 0) for text in f"{ends} {others}".split())))
    assert {*map(tokenizer.piece, tokenizer.eos_token_ids)} == {"</s>", *ends.split()}
    assert tokenizer.decode(tokenizer.eos_token_ids) == ""


def test_the_file_names_further_ends_and_an_html_tag_is_none(load):
    values = letters(tokens=["a", "b", "ab", "</s>", "<1>", "<2>", "<3>"], eos_token_id=4, eot_token_id=5)
    assert load(values | {"eom_token_id": 6}).eos_token_ids == {4, 5, 6}


def test_templates_come_from_the_file_unless_one_is_given_and_run_in_the_sandbox(load):
    values = pieces(chat_template="{{ bos_token }}plain") | {"chat_template.tool_use": "tools{{ eos_token }}"}
    for given, expected in ((None, ["<s>plain", "tools</s>"]), ("{{ 1 }}", ["1", "1"])):
        tokenizer = load(values, given)
        assert [tokenizer.render_chat(HI, template_kwargs={"tools": tools}) for tools in ([], [{}])] == expected
    with pytest.raises(InvalidRequestError, match="unsafe"):
        load(pieces(chat_template="{{ messages.__class__.__name__ }}")).render_chat(HI)
    assert load(pieces()).template is None


def test_a_grammar_runs_on_the_files_tokens(tmp_path):
    path = write(tmp_path / "model.gguf", pieces(("[PAD264]", 5, 0)))
    with closing(Matchers(path, 288, {2})) as matchers:
        mask = matchers.first_mask(Constraint("grammar", "start: /[ab\\[]+/"))
    allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
    assert {*map(Tokenizer(path).piece, allowed)} == {"a", "b", "ab", "<0x61>", "<0x62>", "<0x5B>"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "no vocabulary"),
        (letters(model="no_vocab"), "no vocabulary"),
        (letters(tokens=None), "no vocabulary"),
        (letters(model="t5"), "the tokenizer 't5'"),
        (letters(pre="new\n"), "the pre-tokenizer 'new"),
        (letters(pre=None), "does not name its pre-tokenizer"),
        (letters(merges=None), "no merges"),
        *((letters(merges=[merge]), "not pairs") for merge in ("a", "a b c", "a x", "b a", "<|end|> <|end|>")),
        (letters(token_type=[1, 1]), "9 tokens, and 2 entries in token_type"),
        (pieces(scores=[0.0]), "1 entries in scores"),
        (pieces(("a", 1, 0)), "'a' is repeated"),
        (pieces(*((str(at), 1, 0) for at in range(40))), "304 tokens, and embeddings for 300"),
        (letters(tokens=[1, 2]), "tokens has the wrong type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_vocabulary_that_cannot_be_used_gets_one_line_with_cause_and_remedy(load, values, cause):
    with pytest.raises(KvtideError, match=rf"^\S+\.gguf .*{cause}.*; use .*safetensors.*\Z"):
        load(values, embeddings=300)


@pytest.mark.parametrize("seed", range(3))
def test_any_values_are_either_refused_or_usable(load, seed):
    rng, loaded = random.Random(seed), 0
    odd = [None, True, -1, 0, 3, 2**31 - 1, float("nan"), "", " ", "  ", "▁", "a b", "$A", "<x:1>", ["a"], [7], [0.5]]
    for _ in range(60):
        values = rng.choice([pieces(), letters(token_type=[1] * 9), pieces(model="gemma4", merges=["a b"])])
        for key in rng.sample([*values, "eos_token_id", "unknown_token_id", "add_eos_token", "chat_template"], 2):
            if isinstance(old := values.get(key), list) and rng.random() < 0.8:
                old[rng.randrange(len(old))] = rng.choice([one for one in odd if type(one) is type(old[0])])
            else:
                values[key] = rng.choice(odd)
        with suppress(KvtideError):
            tokenizer = load(values)
            assert isinstance(tokenizer.decode(tokenizer.encode(TEXTS[3] + "ab")), str)
            loaded += 1
    assert 0 < loaded < 60
