"""Stop strings, the thinking budget and the count of reasoning tokens, which all depend on the parts of a reply."""

import json

import pytest

from kvtide.text.chat.parser import ReplyParser
from tests.server.agents import AGENTS, ChatAgent, script
from tests.server.harness import HELLO, serving
from tests.tiny import EOS_TOKEN_ID

CALL = '<tool_call>\n{"name": "depth", "arguments": {"port": "Cork"}}\n</tool_call>'
SWITCHED = "{{ messages[0].content }} {{ reasoning_effort }} {{ mood }}{% if enable_thinking %}<think>{% endif %}"


@pytest.fixture(scope="module")
def thinker(tiny_model):
    """Its prompts open the reasoning, which its random model never closes."""
    defaults = {"enable_thinking": True, "mood": "calm"}
    settings = {
        "default_chat_template_kwargs": defaults,
        "override_generation_config": {"temperature": 0.5, "top_k": 9, "max_new_tokens": 50},
    }
    with serving(tiny_model, chat_template=SWITCHED, speculate=4, **settings) as running:
        yield running


def say(server, *texts):
    server.backend.say([*(token for text in texts for token in server.tokenizer.encode(text)), EOS_TOKEN_ID])


def reasoning_tokens(reply):
    return reply.usage.completion_tokens_details.reasoning_tokens


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", AGENTS)
def test_stop_strings_apply_to_the_visible_text_alone(server, kind, streamed):
    agent = kind(server, streamed)
    agent.tell("How deep?")
    script(server, f"<think>At Cork</think>At Co\n{CALL}")
    turn = agent.ask(stop=["Cork", "\n"])
    assert turn[:4] == ("At Cork", "At Co", [("depth", {"port": "Cork"})], kind.called)
    tokens = script(server, f"<think>At Cork</think>At Cork, I think\n{CALL}")
    turn = agent.ask(stop=["Cork"])
    assert turn[:3] == ("At Cork", "At ", [])
    assert turn.output_tokens < len(tokens) - len(server.tokenizer.encode(CALL))


def test_a_stop_string_in_what_only_looked_like_a_tag_still_stops(server):
    tokens = server.tokenizer.encode("<thi")
    server.backend.say(tokens)
    choice = server.chat(stop=["h"], max_tokens=len(tokens)).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("<t", "stop")
    assert choice.stop_reason == "h"


@pytest.mark.parametrize("kind", AGENTS)
def test_a_spent_budget_closes_the_reasoning_and_the_answer_follows(server, kind):
    agent = kind(server, streamed=True)
    for written, thought in ((["<think>", "The tide"], "The tide"), (["<think>"], ""), ([], "")):
        agent.tell("How deep?")
        say(server, *written, "Seven.")
        assert agent.ask(thinking_token_budget=len(server.tokenizer.encode(thought)))[:2] == (thought, "Seven.")


def test_a_budget_never_cuts_a_character(server):
    say(server, "<think>", "潮", "Seven.")
    message = server.chat(thinking_budget_tokens=1, max_tokens=50, ignore_eos=False).choices[0].message
    assert len(server.tokenizer.encode("潮")) > 1
    assert (message.reasoning, message.content) == ("潮", "Seven.")


@pytest.mark.parametrize("budget", [0, 1, 13, 14])
def test_a_budget_holds_to_the_token_under_drafts_and_a_grammar(thinker, budget):
    fields = {"logit_bias": {"70": 100}, "max_tokens": 40, "thinking_token_budget": budget}
    letter, drafted = thinker.tokenizer.decode([70]), thinker.stats.accepted_tokens
    reply = thinker.chat(**fields)
    assert (reply.choices[0].message.model_dump().get("reasoning", ""), reasoning_tokens(reply)) == (
        letter * budget,
        budget,
    )
    assert set(reply.choices[0].message.content) == {letter}
    assert thinker.stats.accepted_tokens > drafted
    assert thinker.complete("<think>", **fields).choices[0].text.startswith(letter * budget + "</think>")
    if budget == 13:
        assert thinker.chat(**fields, guided_choice=["ebb"]).choices[0].message.content == "ebb"


def test_reasoning_has_two_names_is_counted_and_can_be_left_out(thinker):
    fields = {"logit_bias": {"70": 100}, "n": 2}
    shown, hidden = thinker.chat(**fields), thinker.chat(**fields, include_reasoning=False)
    message = shown.choices[0].message
    assert message.reasoning == message.reasoning_content == thinker.tokenizer.decode([70] * 8)
    assert not {"reasoning", "reasoning_content"} & hidden.choices[0].message.model_dump().keys()
    assert reasoning_tokens(shown) == reasoning_tokens(hidden) == 16


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, " calm<think>"),
        ({"enable_thinking": False}, " calm"),
        ({"reasoning_effort": "none"}, " calm"),
        ({"thinking": {"type": "disabled"}}, " calm"),
        ({"reasoning": {"effort": "none"}}, "none calm"),
        ({"reasoning": {"enabled": False}}, " calm"),
        ({"output_config": {"effort": "high"}}, "high calm<think>"),
        ({"reasoning_effort": "low"}, "low calm<think>"),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True, "mood": "wild"}}, " wild<think>"),
    ],
)
def test_a_requests_variables_lie_over_the_servers(thinker, fields, ending):
    body = {"messages": [{"role": "user", "content": "Hi"}], **fields}
    tokens = json.loads(thinker.fetch("/tokenize", body).data)["tokens"]
    assert thinker.tokenizer.decode(tokens).endswith(ending)
    assert thinker.chat(**body, max_tokens=1).usage.prompt_tokens == len(tokens)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_what_a_request_gives_wins_over_the_servers_sampling_defaults(thinker, path, monkeypatch):
    draws = []
    monkeypatch.setattr(
        thinker.backend, "edit", lambda step, _: draws.extend(step.draws[["temperature", "top_k"]].tolist())
    )
    inputs = {"/v1/completions": {"prompt": "Hi"}, "/v1/responses": {"input": "Hi"}}
    body = {"max_tokens": 1, **inputs.get(path, {"messages": HELLO})}
    for given in ({"temperature": None}, {"temperature": 1}, {"top_k": 0}):
        assert thinker.fetch(path, body | given).status == 200
    assert draws == [(0.5, 9), (1, 9), (0.5, 0)]


def test_max_new_tokens_is_the_default_of_all_but_completions_as_in_vllm(thinker):
    replies = thinker.chat(max_tokens=None), thinker.complete(max_tokens=None), thinker.complete(max_tokens=60)
    assert [reply.usage.completion_tokens for reply in replies] == [50, 16, 50]


def test_a_fault_of_the_parser_does_not_end_the_engine(shared_server, monkeypatch):
    monkeypatch.setattr(ReplyParser, "feed", lambda *_: 1 / 0)
    agent = ChatAgent(shared_server, streamed=False)
    agent.tell("How deep?")
    script(shared_server, "Seven.")
    assert agent.ask().text == "Seven."
