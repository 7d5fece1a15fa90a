import json
import shutil

import pytest

from kvtide.text.chat.conversation import Call, Chat, Tool, assistant_message, tool_message
from kvtide.text.chat.dialect import Dialect
from kvtide.text.tokenizer import Tokenizer
from tests.dialects import FORMATS, HARMONY, HERMES

PLAIN = "{% for m in messages %}REFUSAL<{{ m.role }}>{{ m.content }}{% endfor %}"
TOOLS = [Tool("now")]
CALL = assistant_message("", "Hm", [Call("1", "now", "{}")])


def said(**contents):
    return [{"role": role.rstrip("_"), "content": content} for role, content in contents.items()]


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("false", "<system>a<user>b<system>c<assistant>d<system>e<user>f"),
        ("m.role == 'system' and not loop.first", "<system>a<user>b\n\nc<assistant>d<user>e\n\nf"),
        ("m.role == 'system'", "<user>a\n\nb\n\nc<assistant>d<user>e\n\nf"),
    ],
)
def test_a_system_message_keeps_its_place_whatever_the_template_refuses(tiny_model, refused, expected):
    template = refusing(refused)
    messages = said(system="a", user="b", system_="c", assistant="d", system__="e", user_="f")
    assert Dialect(Tokenizer(tiny_model, template)).render(Chat(messages)) == expected


def test_an_empty_system_message_stays_but_one_that_was_only_a_billing_line_goes(tiny_model):
    dialect = Dialect(Tokenizer(tiny_model, PLAIN.replace("REFUSAL", "")))
    assert dialect.render(Chat(said(system="", user="a"))) == "<system><user>a"
    assert dialect.render(Chat(said(system="x-anthropic-billing-header: 1\n", user="a"))) == "<user>a"


def test_a_reminder_joins_a_result_if_the_template_takes_none_after_one(tiny_model):
    is_refused = "messages[-2:] | map(attribute='role') | list == ['tool', 'system']"
    refusal = "{% if " + is_refused + " %}{{ raise_exception('no') }}{% endif %}"
    messages = [*said(user="a"), CALL, tool_message("1", "noon"), *said(system="Hurry")]
    assert "noon\n\nHurry" in Dialect(Tokenizer(tiny_model, refusal + HERMES)).render(Chat(messages, TOOLS))


@pytest.mark.parametrize("note", [[], said(user="Note")])
def test_the_sequel_is_the_next_prompt_up_to_its_result(tiny_model, note):
    dialect = Dialect(Tokenizer(tiny_model, HERMES))
    history = [*said(user="a"), CALL, tool_message("1", "noon"), *note]
    following = dialect.render(Chat([*history, CALL, tool_message("1", "dusk"), *note], TOOLS))
    assert dialect.render_sequel(Chat(history, TOOLS), CALL) == following.partition("dusk")[0]


def test_a_checkpoints_own_template_for_tools_is_used_only_with_tools(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    named = {"default": PLAIN.replace("REFUSAL", ""), "tool_use": HERMES}
    config = {"chat_template": [{"name": name, "template": source} for name, source in named.items()]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    dialect = Dialect(Tokenizer(folder))
    assert dialect.call_format.name == "hermes"
    assert dialect.render(Chat(said(user="a"))) == "<user>a"
    assert dialect.render(Chat(said(user="a"), TOOLS)).startswith("<|im_start|>system\n<tools>")


def test_a_template_that_asks_for_calls_but_writes_none_gets_them_as_text(tiny_model):
    asking = "{% if tools %}Respond with <|tool_call|> followed by a JSON list. {{ tools | tojson }}{% endif %}"
    dialect = Dialect(Tokenizer(tiny_model, asking + PLAIN.replace("REFUSAL", "")))
    rendered = dialect.render(Chat([*said(user="a"), CALL, tool_message("1", "noon")], TOOLS))
    assert rendered.endswith('<user>a<assistant><|tool_call|>[{"name": "now", "arguments": {}}]<tool>noon')


def refusing(condition):
    return PLAIN.replace("REFUSAL", f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}")


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("false", "<assistant>a<assistant>b<user>c<assistant><user>d"),
        ("m.role != loop.cycle('user', 'assistant')", "<user><assistant>a\n\nb<user>c<assistant><user>d"),
        ("not m.content", "<assistant>a<assistant>b<user>c<assistant> <user>d"),
    ],
)
def test_a_greeting_two_replies_and_an_empty_one_change_only_if_they_are_refused(tiny_model, refused, expected):
    messages = said(assistant="a", assistant_="b", user="c", assistant__="", user_="d")
    assert Dialect(Tokenizer(tiny_model, refusing(refused))).render(Chat(messages)) == expected


@pytest.mark.parametrize(
    ("start", "given", "expected"),
    [
        ("{{ reasoning_effort }}", {"reasoning_effort": "xhigh"}, "xhigh"),
        ("{{ {'low': 1, 'high': 2}[reasoning_effort | default('low')] + 0 }}", {"reasoning_effort": "max"}, "2"),
        (
            HARMONY.replace("if tools", "if true"),
            {"reasoning_effort": "none"},
            "<|start|>system<|message|>Reasoning: low",
        ),
        ("{{ 'on' if thinking else 'off' }}", {"enable_thinking": True}, "on"),
    ],
    ids=["any", "nearest", "harmony", "switch"],
)
def test_the_effort_and_the_switch_reach_the_template_in_its_own_words(tiny_model, start, given, expected):
    dialect = Dialect(Tokenizer(tiny_model, start + refusing("false")))
    assert dialect.render(Chat(said(user="a"), variables=given)).lstrip().startswith(expected)


def test_a_template_that_writes_calls_but_lists_no_tools_gets_an_example_of_its_own(tiny_model):
    dialect = Dialect(Tokenizer(tiny_model, FORMATS["glm"].replace("tools or ()", "()")))
    assert "<tool_call>function_name<arg_key>" in dialect.render(Chat(said(user="a"), TOOLS))
    assert "lists no tools" in dialect.notice


def test_only_a_generic_prompt_is_announced(tiny_model):
    assert "generic prompt" in Dialect(Tokenizer(tiny_model)).notice
    assert Dialect(Tokenizer(tiny_model, HERMES)).notice is None


def test_a_tool_that_is_not_listed_can_be_called_and_leaves_the_prompt_as_it_was(tiny_model):
    dialect = Dialect(Tokenizer(tiny_model, HERMES))
    chat = Chat(said(user="a"), [*TOOLS, Tool("later", is_listed=False)])
    assert dialect.render(chat) == dialect.render(Chat(said(user="a"), TOOLS))
    assert "later" in dialect.expect(chat, "").tools


@pytest.mark.parametrize(
    ("written", "opener"),
    [
        ("{% if m.reasoning %}<my:think>{{ m.reasoning }}</my:think>{% endif %}", "<my:think>"),
        ("{% if m.content is not string %}[THINK]{{ m.content[0].thinking }}[/THINK]{% endif %}", "[THINK]"),
    ],
)
def test_reasoning_goes_back_where_the_template_looks_for_it(tiny_model, written, opener):
    template = PLAIN.replace("REFUSAL", written).replace("{{ m.content }}", "{{ m.content if m.content is string }}")
    dialect = Dialect(Tokenizer(tiny_model, template))
    assert dialect.thought_format.opener == opener
    assert f"{opener}Hm" in dialect.render(Chat([*said(user="a"), assistant_message("b", "Hm")]))
