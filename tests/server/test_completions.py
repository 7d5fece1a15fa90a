import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.server.harness import COMPLETIONS, MODEL, events, serving
from tests.tiny import EOS_TOKEN_ID, PROSE


@pytest.fixture(scope="module")
def oracle(tiny_model):
    """The logprobs of the token after each of the given ones."""
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    return lambda ids: model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)


def texts(reply):
    return [choice.text for choice in reply.choices]


def test_a_greedy_completion_follows_transformers(server, oracle):
    ids = server.tokenizer.encode("The tide")
    prompt_length = len(ids)
    for _ in range(8):
        ids.append(int(oracle(ids)[-1].argmax()))
    reply = server.complete("The tide", echo=True)
    assert texts(reply) == [server.tokenizer.decode(ids)]
    assert (reply.object, reply.model, reply.choices[0].finish_reason) == ("text_completion", MODEL, "length")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt_length, 8, prompt_length + 8)


def test_text_and_ids_alone_or_in_lists_give_the_same(server):
    prompts = ["The tide", "A harbour at night"]
    ids = [server.tokenizer.encode(prompt) for prompt in prompts]
    alone = [texts(server.complete(prompt))[0] for prompt in prompts]
    assert alone[0] != alone[1]
    assert texts(server.complete(prompts)) == texts(server.complete(ids)) == alone
    assert texts(server.complete(ids[1])) == alone[1:]


def test_choices_are_ordered_by_prompt_and_then_by_sample(server):
    prompts = [PROSE[:900], "Short"]  # the second finishes first
    reply = server.complete(prompts, n=2, echo=True, max_tokens=2)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert all(text.startswith(prompts[index // 2]) for index, text in enumerate(texts(reply)))
    assert reply.usage.prompt_tokens == sum(len(server.tokenizer.encode(prompt)) for prompt in prompts)
    assert reply.usage.completion_tokens == 8


def test_seeded_samples_differ_and_repeat(server):
    first, again = (server.complete(n=3, seed=7, temperature=1) for _ in range(2))
    assert len(set(texts(first))) == 3
    assert texts(first) == texts(again)
    assert [choice.finish_reason for choice in first.choices] == ["length"] * 3


def test_a_stream_joins_up_to_the_whole_reply(server):
    fields = {"prompt": ["The tide", "A boat"], "n": 2, "seed": 1, "temperature": 1, "logprobs": 2, "echo": True}
    server.complete(**fields)  # so that both of the next find the same blocks cached
    whole = server.complete(**fields)
    chunks = list(server.complete(**fields, stream=True))
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for column in ("tokens", "text_offset"):
            joined = [entry for part in parts for entry in getattr(part.logprobs, column)]
            assert joined == getattr(choice.logprobs, column)


def test_lm_eval_gets_the_prompts_logprobs_also_when_it_is_cached(server, oracle):
    ids = server.tokenizer.encode(PROSE)
    prompts = [ids[100:170], ids[:3], ids[:1]]
    for temperature in (0, 0.5):
        reply = server.complete(prompts, echo=True, logprobs=1, max_tokens=1, temperature=temperature)
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            table, expected = choice.logprobs, oracle(prompt)
            assert {len(column) for column in table.model_dump().values()} == {len(prompt) + 1}
            assert table.token_logprobs[0] is table.top_logprobs[0] is None
            own = [expected[at, token].item() for at, token in enumerate(prompt[1:])]
            assert table.token_logprobs[1:-1] == pytest.approx(own, abs=0.02)
            best = [max(top.values()) for top in table.top_logprobs[1:]]
            assert best == pytest.approx(expected.max(-1).values.tolist(), abs=0.02)


def test_max_tokens_of_zero_only_scores_the_prompt(server):
    reply = server.complete("The tide turns", echo=True, logprobs=0, max_tokens=0)
    assert texts(reply) == ["The tide turns"]
    assert len(reply.choices[0].logprobs.tokens) == reply.usage.prompt_tokens
    assert reply.usage.completion_tokens == 0


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_point_at_each_tokens_text(server, as_ids):
    prompt = "Tide é 潮 turns"
    server.backend.say(server.tokenizer.encode(" at 六 today"))
    reply = server.complete(server.tokenizer.encode(prompt) if as_ids else prompt, echo=True, logprobs=0, max_tokens=7)
    text, table = reply.choices[0].text, reply.choices[0].logprobs
    assert text.startswith(prompt + " at 六")
    assert "bytes:\\xe6" in table.tokens
    for token, offset in zip(table.tokens, table.text_offset, strict=True):
        assert text[offset] in "é潮六" if token.startswith("bytes:") else text.startswith(token, offset)


def test_characters_and_stop_strings_may_be_split_across_tokens(server):
    tokens = server.tokenizer.encode("潮 🌊 EN, END and more")
    stop = ["one", "two", "three", "four", "END"]
    server.backend.say(tokens)
    whole = server.complete(stop=stop, max_tokens=99).choices[0]
    server.backend.say(tokens)
    parts = [chunk.choices[0] for chunk in server.complete(stop=stop, max_tokens=99, stream=True)]
    assert whole.text == "".join(part.text for part in parts) == "潮 🌊 EN, "
    assert whole.finish_reason == parts[-1].finish_reason == "stop"
    assert whole.stop_reason == parts[-1].stop_reason == "END"


@pytest.mark.parametrize(
    ("fields", "num_tokens", "reason"),
    [
        ({"logit_bias": {str(EOS_TOKEN_ID): 100}, "ignore_eos": False}, 1, "stop"),
        ({"logit_bias": {str(EOS_TOKEN_ID): 100}, "ignore_eos": False, "min_tokens": 3}, 4, "stop"),
        ({"logit_bias": {str(EOS_TOKEN_ID): 100}}, 8, "length"),
        ({"logit_bias": {"70": 100}, "stop_token_ids": [70]}, 1, "stop"),
        ({"max_tokens": 3.0}, 3, "length"),
        ({"max_tokens": None}, 16, "length"),
        ({"max_tokens": None, "max_completion_tokens": 3}, 3, "length"),
    ],
)
def test_fields_decide_where_a_reply_ends(server, fields, num_tokens, reason):
    reply = server.complete(**fields)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (num_tokens, reason)
    assert reply.choices[0].stop_reason == fields.get("stop_token_ids", [None])[0]


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_narrowest_cut_is_greedy(server, cut):
    assert texts(server.complete(temperature=2, **cut)) == texts(server.complete())


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_reaches_the_sampler(server, penalty):
    edits = []
    server.backend.edit = lambda step, _: edits.extend(step.edits[["penalty", "bias"]].tolist())
    server.complete(max_tokens=2, **{penalty: 1.5})
    assert set(edits) == {(1.5, 0) if penalty == "repetition_penalty" else (1, -1.5)}


def test_special_tokens_show_only_on_request(server):
    fields = {"logit_bias": {"1": 100}, "max_tokens": 1}
    assert texts(server.complete(**fields)) == [""]
    assert texts(server.complete(**fields, skip_special_tokens=False)) == ["<|im_start|>"]


def test_max_tokens_is_clamped_to_the_context(tiny_model):
    with serving(tiny_model, max_model_len=64) as server:
        reply = server.complete([7] * 60, max_tokens=32_000)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (64, "length")


def test_cached_tokens_are_reported_and_a_salt_hides_them(server):
    def cached(salt):
        return server.complete(list(range(10, 75)), cache_salt=salt).usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 64, 0]


def test_the_metrics_have_each_samples_lengths(server):
    before = server.metrics()
    server.complete([1] * 30, n=2, max_tokens=4)
    after = server.metrics()
    for name, length, below, above in (("prompt", 30, "20.0", "50.0"), ("generation", 4, "2.0", "5.0")):
        stem = f"vllm:request_{name}_tokens"
        keys = f"{stem}_sum", (f"{stem}_bucket", below), (f"{stem}_bucket", above)
        assert [after[key] - before[key] for key in keys] == [2 * length, 0, 2]


def test_usage_comes_in_a_last_chunk_without_choices(server):
    assert not any(chunk.usage for chunk in server.complete(stream=True))
    *chunks, last = server.complete(stream=True, stream_options={"include_usage": True})
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage) == ([], server.complete().usage)


def test_each_step_is_sent_at_once_with_running_usage(server):
    server.backend.allow(0)
    options = {"include_usage": True, "continuous_usage_stats": True}
    with server.complete(stream=True, stream_options=options) as stream:
        for count in range(1, 9):
            server.backend.allow(1)
            assert next(stream).usage.completion_tokens == count


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_logprobs_that_json_cannot_hold_become_a_number(server, value, stream):
    server.backend.edit = lambda _, result: (result.logprobs.fill(value), result.top_logprobs.fill(value))
    data = server.fetch(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "logprobs": 2, "stream": stream}).data
    table = (events(data)[0] if stream else json.loads(data))["choices"][0]["logprobs"]
    assert {*table["token_logprobs"], *table["top_logprobs"][0].values()} == {-9999}
