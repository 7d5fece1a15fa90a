import pytest

from tests.engine.fake import Client, ask, make_engine, text


def test_the_fake_backend_notices_one_wrong_row():
    client = Client(make_engine()).run(ask(text(100)))
    client.engine.backend.pool[1, 0, 0, 0, 5] += 1
    again = ask(text(100))
    assert not client.run(again).is_right(again)


def test_a_prompt_of_exactly_one_block_hits_the_second_time():
    first, second = ask(text(32)), ask(text(32))
    client = Client(make_engine()).run(first).run(second)
    assert (client.cached_tokens(first), client.cached_tokens(second)) == (0, 31)
    assert client.is_right(second)


def test_a_reply_sent_back_as_history_hits_with_its_generated_tokens():
    turn = ask(text(20), 80)
    client = Client(make_engine()).run(turn)
    next_turn = ask(turn.prompt + client.tokens(turn) + text(10, 1))
    assert client.run(next_turn).cached_tokens(next_turn) == 96
    assert client.is_right(next_turn)


def test_chats_that_arrive_together_compute_their_system_prompt_once():
    chats = [ask(text(128) + text(9, seed)) for seed in range(1, 17)]
    client = Client(make_engine(max_num_batched_tokens=48)).run(*chats)
    assert all(map(client.is_right, chats))
    assert client.engine.stats.computed_tokens == 128 + 16 * (9 + 3)


def test_a_request_that_waits_for_a_prefix_computes_it_when_the_first_is_aborted():
    client = Client(make_engine(max_num_batched_tokens=32))
    first, second = ask(text(200)), ask(text(200))
    client.add(first, second)
    client.step(2)
    client.engine.abort(first)
    assert client.run().is_right(second)
    assert client.cached_tokens(second) == 64


@pytest.mark.parametrize("field", ["cache_salt", "tenant"])
def test_another_salt_or_tenant_misses(field):
    requests = [ask(text(100), **{field: name}) for name in "aba"]
    client = Client(make_engine()).run(*requests)
    assert [client.cached_tokens(request) for request in requests] == [0, 0, 96]


def test_nothing_hits_without_prefix_caching():
    second = ask(text(100))
    assert Client(make_engine(prefix_caching=False)).run(ask(text(100))).run(second).cached_tokens(second) == 0


def test_a_prefix_outlives_its_tail():
    again = ask(text(8 * 32 + 1))
    client = Client(make_engine(10)).run(ask(text(8 * 32), 1)).run(ask(text(5 * 32, 1), 1)).run(again)
    assert client.cached_tokens(again) == 5 * 32


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("length", [1, 64, 65, 70])
def test_three_seeded_samples_differ_repeat_and_share_their_prompt(length, prefix_caching):
    request = ask(text(length), 12, n=3, seed=7, temperature=1)
    client = Client(make_engine(prefix_caching=prefix_caching)).run(request)
    assert len({tuple(client.tokens(request, index)) for index in range(3)}) == 3
    assert client.is_right(request)
    assert sorted(delta.index for delta in client.deltas[request] if delta.finish_reason) == [0, 1, 2]
    assert client.engine.stats.computed_tokens == length - 1 + 3 * 12


def test_samples_hold_one_copy_of_the_prompts_full_blocks():
    client = Client(make_engine())
    client.add(ask(text(5 * 32 + 3), 10, n=4))
    client.step(3)
    assert (client.engine.stats.running, client.engine.stats.held_blocks) == (4, 5 + 4)
