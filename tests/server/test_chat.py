import json
import shutil

import pytest
from transformers import AutoTokenizer

from tests.server.agents import script
from tests.server.harness import CHAT, HELLO, MODEL, serving
from tests.tiny import PROSE


def content(reply):
    return reply.choices[0].message.content


@pytest.mark.parametrize(
    "options",
    [{}, {"add_generation_prompt": False}, {"add_generation_prompt": False, "continue_final_message": True}],
)
def test_a_chat_is_the_completion_of_transformers_prompt(server, tiny_model, options):
    messages = [*HELLO, {"role": "assistant", "content": "The tide is"}]
    oracle = AutoTokenizer.from_pretrained(tiny_model)
    ids = oracle.apply_chat_template(messages, **{"add_generation_prompt": True} | options)["input_ids"]
    reply = server.chat(messages, **options)
    assert (reply.object, reply.model, reply.choices[0].message.role) == ("chat.completion", MODEL, "assistant")
    assert reply.usage.prompt_tokens == len(ids)
    assert content(reply) == server.complete(ids).choices[0].text


def test_the_role_comes_once_with_the_first_token(server):
    tokens = server.tokenizer.encode("The tide turns at noon")
    server.backend.say(tokens)
    server.backend.allow(1)
    with server.chat(stream=True, max_tokens=len(tokens)) as stream:
        first = next(stream)
        server.backend.allow()
        chunks = [first, *stream]
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert (deltas[0].role, deltas[0].content) == ("assistant", server.tokenizer.decode(tokens[:1]))
    assert {delta.role for delta in deltas[1:]} == {None}
    assert "".join(delta.content for delta in deltas) == "The tide turns at noon"
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}


def test_the_sdks_stream_helper_rebuilds_each_sample(server):
    fields = {"model": MODEL, "messages": HELLO, "n": 2, "seed": 3, "max_tokens": 200, "logprobs": True}
    fields["extra_body"] = {"logit_bias": {"70": 9}, "stop_token_ids": [70], "min_tokens": 3}
    whole = server.client.chat.completions.create(**fields)
    with server.client.chat.completions.stream(**fields) as stream:
        rebuilt = stream.get_final_completion()
    for streamed, choice in zip(rebuilt.choices, whole.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
        assert [entry.token for entry in streamed.logprobs.content] == [e.token for e in choice.logprobs.content]


def test_nulls_parts_and_the_developer_role_read_as_their_plain_forms(server):
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One\nTwo"},
        {"role": "assistant", "content": ""},
        *HELLO,
    ]
    dressed = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "x"}}]},
        {"role": "user", "name": None, "content": [{"type": "text", "text": text} for text in ("One", "Two")]},
        {"role": "assistant", "content": None, "tool_calls": None, "function_call": None, "refusal": None},
        *HELLO,
    ]
    nulls = dict.fromkeys(("n", "stop", "seed", "tools", "top_p", "logprobs", "logit_bias", "stream_options"))
    bookkeeping = {"user": "u", "metadata": {"a": 1}, "store": False, "parallel_tool_calls": True, "chat_id": 3}
    harmless = {"response_format": {"type": "text"}, "tool_choice": "none", "functions": []}
    expected, reply = server.chat(plain), server.chat(dressed, **nulls, **bookkeeping, **harmless)
    assert (content(reply), reply.usage.prompt_tokens) == (content(expected), expected.usage.prompt_tokens)


def test_max_completion_tokens_beats_max_tokens(server):
    assert server.chat(max_completion_tokens=3, max_tokens=5).usage.completion_tokens == 3


def test_without_a_limit_a_reply_runs_to_the_end_of_the_context(tiny_model):
    with serving(tiny_model, max_model_len=64) as server:
        assert server.chat(max_tokens=None).usage.total_tokens == 64


def test_a_reply_sent_back_as_history_is_cached(server):
    question = [{"role": "user", "content": "What of the tide?"}]
    tokens = server.tokenizer.encode(PROSE[:300].strip())
    server.backend.say(tokens)
    first = server.chat(question, max_tokens=len(tokens))
    second = server.chat([*question, first.choices[0].message.model_dump(), *HELLO])
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 33 > first.usage.prompt_tokens


def test_logprobs_spell_out_the_reply(server):
    tokens = server.tokenizer.encode("a 潮")
    server.backend.say(tokens)
    entries = server.chat(logprobs=True, top_logprobs=3, max_tokens=len(tokens)).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "a 潮"
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert len(top) == 3
        assert top == sorted(top, reverse=True)
        assert entry.logprob == top[0]  # the draw was greedy
    assert server.chat().choices[0].logprobs is None


def test_logprob_token_ids_take_the_place_of_the_likeliest(server):
    likeliest = server.chat(logprobs=True, top_logprobs=20, max_tokens=3).choices[0].logprobs.content
    asked = [entry for entry in likeliest[0].top_logprobs[::-1] if len(server.tokenizer.encode(entry.token)) == 1][:2]
    ids = [server.tokenizer.encode(entry.token)[0] for entry in asked]
    entries = (
        server.chat(logprobs=True, top_logprobs=5, logprob_token_ids=ids, max_tokens=3).choices[0].logprobs.content
    )
    assert entries[0].top_logprobs == asked
    assert [(entry.token, entry.logprob) for entry in entries] == [(entry.token, entry.logprob) for entry in likeliest]
    for choice in server.complete(["a", "b"], logprobs=0, logprob_token_ids=ids).choices:
        for token, top in zip(choice.logprobs.tokens, choice.logprobs.top_logprobs, strict=True):
            assert top.keys() == {token, *(entry.token for entry in asked)}


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tools_call_is_text_and_goes_back_into_the_history(server, stream):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ls .*"}}
    tools = [{"type": "custom", "custom": {"name": "sh", "format": grammar}}, {"function": {"name": "now"}}]
    written = [("sh", '{"input": "ls \\"a\\""}'), ("now", "{}"), ("sh", '{"command": "ls b"}')]
    said = "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in written)
    script(server, said)
    reply = server.chat(tools=tools, stream=stream, max_tokens=500, ignore_eos=False)
    messages = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    dumped = [call for message in messages for call in message.model_dump(warnings=False)["tool_calls"] or ()]
    calls = [call for call in dumped if call["id"]]
    assert [call["type"] for call in calls] == ["custom", "function", "custom"]
    assert [call["custom"] for call in calls[::2]] == [{"name": "sh", "input": text} for text in ('ls "a"', "ls b")]
    history = [*HELLO, {"role": "assistant", "tool_calls": calls[:1]}]
    choice = {"type": "custom", "custom": {"name": "sh"}}
    tokens = json.loads(server.fetch("/tokenize", {"messages": history, "tools": tools, "tool_choice": choice}).data)
    prompt = server.tokenizer.decode(tokens["tokens"])
    assert "ls .*" in prompt and written[0][1] in prompt


def test_a_template_gets_the_requests_variables(tiny_model):
    with serving(tiny_model, chat_template="{{ mood }} {{ messages[0].name }}") as server:
        reply = server.chat([{"role": "user", "name": "Ann"}], chat_template_kwargs={"mood": "calm"})
        assert content(reply) == server.complete("calm Ann").choices[0].text


def test_a_model_without_a_template_says_how_to_get_one(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with serving(folder) as server:
        assert "--chat-template" in server.refusal(CHAT, {"messages": HELLO})["message"]
