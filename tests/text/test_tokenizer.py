import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from kvtide.support.errors import InvalidRequestError, KvtideError
from kvtide.text.tokenizer import Tokenizer
from tests.tiny import PROSE

TEXTS = ["", "The tide", "  two spaces\r\n\tand more ", "é潮🌊 e\u0301", "a</s>b<|im_end|> c", PROSE]


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_ids_are_those_of_transformers(tokenizer, oracle, add_special_tokens):
    for text in TEXTS:
        assert tokenizer.encode(text, add_special_tokens) == oracle.encode(text, add_special_tokens=add_special_tokens)
    assert tokenizer.eos_token_ids == {oracle.eos_token_id}


@pytest.mark.parametrize("skip", [True, False])
@given(text=st.sampled_from(TEXTS) | st.text(max_size=20))
@settings(deadline=None, max_examples=40)
def test_text_is_that_of_transformers(tokenizer, oracle, skip, text):
    ids = tokenizer.encode(text)
    expected = oracle.decode(ids, skip_special_tokens=skip)
    assert tokenizer.decode(ids, skip).rstrip("\ufffd") == expected.rstrip("\ufffd")


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str)
def test_a_llama_tokenizer_places_spaces_as_its_config_says(sentencepiece, tmp_path, options):
    path = shutil.copytree(sentencepiece, tmp_path / "llama") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizer"} | options))
    tokenizer, oracle = Tokenizer(path.parent), AutoTokenizer.from_pretrained(path.parent)
    for text in TEXTS:
        assert tokenizer.encode(text) == (ids := oracle.encode(text))
        assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True)


def test_ids_that_only_the_model_has_are_spelled_as_nothing(tokenizer):
    assert tokenizer.decode([10**6, *tokenizer.encode("tide"), 2**40]) == "tide"


def test_offsets_cut_the_text_where_its_tokens_begin(tokenizer):
    text = "The  tide turns,\nat noon"
    ids, starts = tokenizer.encode(text), tokenizer.offsets(text)
    assert [text[:start] for start in starts] == [tokenizer.decode(ids[:count]) for count in range(len(ids))]


@pytest.mark.parametrize("text", ["a\ud800", b"bytes"])
def test_what_is_not_text_is_refused(tokenizer, text):
    with pytest.raises(InvalidRequestError, match=r"^prompt"):
        tokenizer.encode(text)


def test_a_huge_text_is_refused_after_a_sliver_of_it_is_encoded(tokenizer, monkeypatch):
    lengths, encode = [], tokenizer._ids
    monkeypatch.setattr(tokenizer, "_ids", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest))
    with pytest.raises(InvalidRequestError, match="maximum context length is 8192 tokens"):
        tokenizer.encode("word " * 6_000_000, context_length=8192)
    assert sum(lengths) < 100_000


def test_a_long_text_of_few_tokens_is_not_refused(smollm):
    tokenizer, text = Tokenizer(smollm), (" " * 60 + "x") * 1500
    ids = tokenizer.encode(text)
    assert len(text) > 10 * len(ids)
    assert tokenizer.encode(text, context_length=len(ids)) == ids


def test_a_missing_or_damaged_file_is_named(sentencepiece, tmp_path):
    with pytest.raises(KvtideError, match=r"no tokenizer\.json"):
        Tokenizer(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copytree(sentencepiece, tmp_path, dirs_exist_ok=True)
        (tmp_path / name).write_text("{")
        with pytest.raises(KvtideError, match=name):
            Tokenizer(tmp_path)


def test_special_tokens_may_be_named_in_the_older_file(sentencepiece, tmp_path):
    shutil.copy(sentencepiece / "tokenizer.json", tmp_path)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    assert Tokenizer(tmp_path).eos_token_ids == {2}
