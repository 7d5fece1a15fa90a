import json
import shutil

import pytest
from transformers import AutoTokenizer

from kvtide.support.errors import InvalidRequestError, KvtideError
from kvtide.text.tokenizer import Tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is <b>潮</b> {{ 1 + 1 }}?"},
    {"role": "assistant", "content": "It is the "},
]


def encode_chat(tokenizer, messages, **options):
    return tokenizer.encode_rendered(tokenizer.render_chat(messages, **options))


def rendered(folder, template, messages=CHAT, **options):
    tokenizer = Tokenizer(folder, template)
    return tokenizer.decode(encode_chat(tokenizer, messages, **options), skip_special_tokens=False)


@pytest.mark.parametrize("messages", [CHAT, CHAT[:2], CHAT[1:2]], ids=len)
@pytest.mark.parametrize(("opens", "continues"), [(True, False), (False, False), (False, True)])
def test_ids_are_those_of_apply_chat_template(tokenizer, oracle, messages, opens, continues):
    options = {"add_generation_prompt": opens, "continue_final_message": continues}
    assert encode_chat(tokenizer, messages, **options) == oracle.apply_chat_template(messages, **options)["input_ids"]


def test_there_is_one_bos_when_both_template_and_tokenizer_write_it(sentencepiece):
    tokenizer = Tokenizer(sentencepiece)
    for ids in (tokenizer.encode("a"), encode_chat(tokenizer, CHAT)):
        assert (ids[0], ids.count(1)) == (1, 1)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }} {{ messages[1] | tojson(indent=2, sort_keys=true) }}",
        "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}{{ m.role }}{% endfor %}",
        "{% for m in messages %}\n  {% generation %}\n{{ m.content }}\n  {% endgeneration %}\n{% endfor %}\n",
        "{{ tools is none }} {{ documents is none }} {{ strftime_now('%%') }}",
        "{{ eos_token }} {{ bos_token is defined }}",
        "{% set state = namespace(n=0) %}{% set state.n = depth %}{{ state.n }}",
    ],
)
def test_templates_have_the_helpers_that_transformers_gives_them(tiny_model, template):
    oracle = AutoTokenizer.from_pretrained(tiny_model)
    expected = oracle.apply_chat_template(CHAT, chat_template=template, tokenize=False, depth=3)
    assert rendered(tiny_model, template, template_kwargs={"depth": 3}) == expected


def test_the_flag_beats_the_file_which_beats_the_config(tiny_model, tmp_path):
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert rendered(tmp_path, None) == "config"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert rendered(tmp_path, None) == "file"
    assert rendered(tmp_path, "{{ 'flag' }}") == "flag"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_file_reads_as_an_editor_saved_it(tiny_model, tmp_path, encoding):
    path = tmp_path / "mine.jinja"
    path.write_bytes("{% if true %}\r\né\r\n{% endif %}\r\nend\r\n".encode(encoding))
    assert rendered(tiny_model, str(path)) == "é\nend"


@pytest.mark.parametrize(("template", "cause"), [("{% for %}", "line 1"), ("no-such.jinja", "cannot read")])
def test_a_broken_template_stops_the_start(tiny_model, template, cause):
    with pytest.raises(KvtideError, match=cause):
        Tokenizer(tiny_model, template)


def test_a_templates_refusal_reaches_the_caller(sentencepiece):
    with pytest.raises(InvalidRequestError, match="system must come first") as caught:
        rendered(sentencepiece, None, CHAT[::-1])
    assert caught.value.field == "messages"


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}"])
def test_a_template_cannot_reach_python_or_change_its_input(tiny_model, template):
    with pytest.raises(InvalidRequestError, match="unsafe"):
        rendered(tiny_model, template)


def test_a_message_that_the_template_drops_cannot_be_continued(tiny_model):
    with pytest.raises(InvalidRequestError, match="cannot be continued"):
        rendered(tiny_model, "{{ messages[0].content }}", continue_final_message=True)
