"""Models that write their reasoning in channels, as gpt-oss and Gemma 4 do."""

import json

import pytest

from tests import dialects
from tests.server.agents import AGENTS, script
from tests.server.harness import serving

THOUGHTS = {
    dialects.HARMONY: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
    dialects.CHANNELS: "<|channel>thought\nHm.\n<channel|>",
}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module", params=THOUGHTS, ids=["harmony", "gemma4"])
def template(request):
    return request.param


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory, template):
    model = dialects.with_markers(tiny_model, tmp_path_factory.mktemp("marked"), dialects.CHANNEL_TOKENS)
    with serving(model, chat_template=template) as running:
        yield running


@pytest.mark.parametrize("kind", AGENTS)
def test_every_api_parts_the_reasoning_from_the_answer(server, template, kind):
    agent = kind(server, streamed=True)
    for _ in range(2):
        agent.tell("How deep?")
        script(server, THOUGHTS[template] + "Seven metres.")
        assert agent.ask(**THINKING)[:3] == ("Hm.", "Seven metres.", [])


def test_a_budget_closes_each_channel_of_reasoning(server, template):
    opening, _, closing = THOUGHTS[template].partition("Hm.")
    _, bridge, head = closing.partition("assistant")
    said = [opening.strip()] * (1 + bool(bridge)) + [head, "Seven."]
    server.backend.say([token for text in said for token in server.tokenizer.encode(text)])
    reply = server.chat(thinking_token_budget=0, stop=["."], max_tokens=99, **THINKING)
    assert reply.choices[0].message.content == "Seven"
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0


def test_a_structured_reply_comes_in_the_answers_channel(server, template):
    server.backend.edit = None
    opener, closer = ("<|channel|>", "<|end|>") if template == dialects.HARMONY else ("<|channel>", "<channel|>")
    biases = {server.tokenizer.special_ids[tag]: 50 for tag in (opener, closer)}
    biases[server.tokenizer.special_ids[closer]] = 100
    fields = {"guided_json": {"type": "boolean"}, "logit_bias": biases, "max_tokens": 60, "ignore_eos": False}
    for choice in server.chat(n=4, temperature=1, seed=1, **fields, **THINKING).choices:
        assert isinstance(json.loads(choice.message.content), bool)
