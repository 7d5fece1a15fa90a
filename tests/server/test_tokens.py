import json

import openai
import pytest
from transformers import AutoTokenizer

from kvtide.text.tokenizer import Tokenizer
from tests.server.agents import anthropic_client
from tests.server.harness import CHAT, COMPLETIONS, HELLO, serving
from tests.tiny import CHAT_TEMPLATE


def ask(server, path, body=None):
    response = server.fetch(path, body)
    assert response.status == 200, response.data
    return json.loads(response.data)


def test_text_and_messages_become_transformers_tokens_and_come_back(server, tiny_model):
    oracle, text = AutoTokenizer.from_pretrained(tiny_model), "The 潮<|im_end|>" * 400  # beyond the context
    reply = ask(server, "/tokenize", {"prompt": text, "return_token_strs": True})
    assert (reply["tokens"], reply["token_strs"]) == (oracle.encode(text), oracle.tokenize(text))
    assert reply["count"] == len(reply["tokens"]) > reply["max_model_len"] == 2048
    assert ask(server, "/detokenize", {"tokens": reply["tokens"]}) == {"prompt": text}
    expected = oracle.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert ask(server, "/tokenize", {"messages": HELLO})["tokens"] == expected


def test_the_tokenizer_describes_itself(server):
    info = ask(server, "/tokenizer_info")
    assert (info["eos_token"], info["bos_token"], info["chat_template"]) == ("<|im_end|>", None, CHAT_TEMPLATE)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt"),
        ("/detokenize", {"tokens": [515]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
    ],
)
def test_a_bad_field_is_named(server, path, body, field):
    assert server.refusal(path, body)["param"] == field


def test_no_route_tokenizes_all_of_a_text_that_is_far_too_long(server, monkeypatch):
    text, lengths, encode = "tide " * 2_000_000, [], Tokenizer._ids
    monkeypatch.setattr("kvtide.text.tokenizer._MIN_MAX_CHARS", len(text) + 100)  # or its length alone would do
    monkeypatch.setattr(Tokenizer, "_ids", lambda self, text, add: lengths.append(len(text)) or encode(self, text, add))
    body = {"prompt": text}, {"input": text}, {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    paths = {COMPLETIONS: 0, "/tokenize": 0, "/v1/responses": 1, CHAT: 2, "/v1/messages/count_tokens": 2}
    for path, kind in paths.items():
        lengths.clear()
        assert server.fetch(path, body[kind]).status == 400
        assert 0 < sum(lengths) < len(text) / 10


def test_a_model_answers_to_each_alias_and_pattern(tiny_model):
    with serving(tiny_model, served_model_name=["org/tide", "claude-*", "ebb"]) as server:
        assert [model.id for model in server.client.models.list()] == ["org/tide", "ebb"]
        assert [model.display_name for model in anthropic_client(server).models.list()] == ["org/tide", "ebb"]
        for name in ("org/tide", "ebb", "claude-any-4"):
            assert server.client.models.retrieve(name).id == name
            assert server.client.chat.completions.create(model=name, messages=HELLO, max_tokens=1).model == name
        with pytest.raises(openai.NotFoundError, match="--served-model-name"):
            server.client.models.retrieve("claude")
