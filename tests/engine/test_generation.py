from collections import Counter

import numpy as np
import pytest

from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import InvalidRequestError
from tests.engine.fake import VOCAB_SIZE, Client, ask, make_engine, solo, text

CYCLE = list(range(VOCAB_SIZE)) * 3


def greedy(prompt, count):
    request = ask(prompt, count)
    return solo(request).tokens(request)


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.9},
        {"frequency_penalty": -0.5, "presence_penalty": 2, "logit_bias": {3: 2.5, 4: -100}},
    ],
)
def test_additive_penalties_count_generated_tokens_only(fields):
    request = ask(text(40), 60, logprobs=VOCAB_SIZE, **fields)
    params, counts = request.params, Counter()
    client = Client(make_engine(max_logprobs=VOCAB_SIZE, speculate=3)).run(request)
    for chosen, _, top in client.answer(request)[0]:
        scores = {
            token: logprob
            + params.logit_bias.get(token, 0)
            - params.frequency_penalty * counts[token]
            - params.presence_penalty * (token in counts)
            for token, logprob in top
        }
        assert scores[chosen] == pytest.approx(max(scores.values()), abs=1e-4)
        counts[chosen] += 1
    assert client.tokens(request) != greedy(request.prompt, 60)


def test_the_repetition_penalty_covers_the_prompt_and_the_reply():
    request = ask(list(range(8)), 12, repetition_penalty=1000)
    tokens = request.prompt + solo(request).tokens(request)
    assert len(set(tokens)) == len(tokens)


def test_penalties_keep_count_of_more_tokens_than_first_had_room():
    engine = make_engine(vocab_size=500)
    engine.add(ask(list(range(200)), repetition_penalty=2, logit_bias={499: 5}))
    edits = engine.scheduler.shares.waiting[0].edits.after(0)
    assert sorted(edits.tolist()) == [*((token, 2, 0) for token in range(200)), (499, 1, 5)]


@pytest.mark.parametrize("speculate", [0, 4])
def test_min_tokens_bans_stop_tokens_for_exactly_that_long(speculate):
    request = ask(CYCLE, 30, min_tokens=7, logit_bias={5: 100})
    client = Client(make_engine(eos_token_ids=frozenset({5}), speculate=speculate)).run(request)
    assert client.tokens(request).index(5) == 7
    assert client.deltas[request][-1].finish_reason == "stop"


def test_ignore_eos_keeps_the_requests_own_stop_tokens():
    free = greedy(text(10), 20)
    stop = next(token for token in free if token != free[0])
    request = ask(text(10), 20, ignore_eos=True, stop_token_ids=[stop])
    client = Client(make_engine(eos_token_ids=frozenset(free[:1]))).run(request)
    assert client.tokens(request) == free[: free.index(stop) + 1]


def test_a_reply_ends_with_the_context():
    request = ask(text(30), None)
    assert len(Client(make_engine(max_model_len=40)).run(request).tokens(request)) == 10


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_are_the_same_cached_chunked_and_preempted(max_tokens):
    request = ask(text(150), max_tokens, prompt_logprobs=2, n=2)
    client = Client(make_engine(max_num_batched_tokens=40)).run(ask(text(150)))
    client.add(request)
    client.step(2)
    client.engine.scheduler.preempt(client.engine.scheduler.running[0])
    first, second = client.run().deltas[request]
    assert [entry.token for entry in first.prompt_logprobs] == request.prompt[1:]
    assert first.prompt_logprobs == second.prompt_logprobs == solo(request).deltas[request][0].prompt_logprobs
    assert len(first.tokens) == max_tokens


def test_a_prompt_logprob_is_what_generating_that_token_reports():
    reply = ask(text(10), 30)
    generated = solo(reply).answer(reply)[0]
    scored = ask(reply.prompt + [entry.token for entry in generated], 0, prompt_logprobs=0)
    assert [*solo(scored).deltas[scored][0].prompt_logprobs][9:] == generated


def test_samples_without_a_seed_differ():
    requests = [ask(text(10), 30, temperature=2) for _ in range(2)]
    client = Client(make_engine()).run(*requests)
    assert client.tokens(requests[0]) != client.tokens(requests[1])


def test_numpy_numbers_are_as_good_as_pythons():
    plain = ask([1, 2], 9, seed=5, temperature=1)
    numpy = ask(list(np.array([1, 2])), np.int8(9), seed=np.int64(5), temperature=np.float32(1), priority=np.int8(3))
    client = Client(make_engine()).run(plain, numpy)
    assert client.answer(plain) == client.answer(numpy)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 0),
        ("n", True),
        ("max_tokens", 1.5),
        ("min_tokens", 17),
        ("temperature", float("nan")),
        ("top_p", 1.1),
        ("seed", 2**64),
        ("stop", [""]),
        ("logit_bias", {1: 101}),
        ("stop_token_ids", [-1]),
    ],
)
def test_a_bad_parameter_is_refused_by_name(field, value):
    with pytest.raises(InvalidRequestError, match=field) as refusal:
        SamplingParams(**{field: value})
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", []),
        ("prompt", [VOCAB_SIZE]),
        ("prompt", [1.0]),
        ("prompt", [1] * 100),
        ("logit_bias", {VOCAB_SIZE: 1}),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("n", 129),
        ("logprobs", 21),
        ("stop", ["a"] * 65),
        ("priority", "high"),
        ("cache_salt", 7),
    ],
)
def test_a_request_beyond_a_limit_is_refused_by_name(field, value):
    with pytest.raises(InvalidRequestError) as refusal:
        make_engine(max_model_len=100).prepare(ask(**{"prompt": [1], field: value}))
    assert refusal.value.field == field
