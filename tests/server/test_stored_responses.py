import threading

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtide.runtime.intake import Intake
from kvtide.server.response_store import ResponseStore, StoredResponse
from tests.server.agents import prompt_of, script
from tests.server.harness import MODEL, serving

RESPONSES = "/v1/responses"


def respond(client, text="Hi", **fields):
    return client.responses.create(model=MODEL, input=text, max_output_tokens=20, **fields)


def test_a_chain_has_the_prompt_of_its_whole_history_without_earlier_instructions(server):
    history, previous = [], None
    for number in range(3):
        script(server, f"Answer {number}")
        fields = {"instructions": f"Rule {number}", "previous_response_id": previous, "stream": number == 1}
        reply = respond(server.client, f"Question {number}", **fields)
        reply = list(reply)[-1].response if number == 1 else reply
        assert server.client.responses.retrieve(reply.id) == reply
        assert (reply.previous_response_id, reply.store) == (previous, True)
        history += [{"role": "user", "content": f"Question {number}"}, reply.output[0].to_dict()]
        previous = reply.id
    question = {"role": "user", "content": "And?"}
    whole = prompt_of(server, RESPONSES, {"input": [*history, question]})
    assert prompt_of(server, RESPONSES, {"input": "And?", "previous_response_id": previous}) == whole
    count = server.client.responses.input_tokens.count(input="And?", previous_response_id=previous)
    assert count.input_tokens == respond(server.client, [*history, question]).usage.input_tokens
    referring = [{"type": "item_reference", "id": item["id"]} if "id" in item else item for item in history]
    assert prompt_of(server, RESPONSES, {"input": [*referring, question]}) == whole

    server.client.responses.delete(reply.previous_response_id)
    with pytest.raises(openai.NotFoundError):
        server.client.responses.retrieve(reply.previous_response_id)
    assert prompt_of(server, RESPONSES, {"input": "And?", "previous_response_id": previous}) == whole


def test_a_small_request_with_a_stored_history_is_not_prepared_on_the_event_loop(server, monkeypatch):
    threads, turn = [], Intake.turn
    monkeypatch.setattr(
        Intake, "turn", lambda *args, **more: threads.append(threading.get_ident()) or turn(*args, **more)
    )
    respond(server.client, previous_response_id=respond(server.client).id)
    assert len(set(threads)) == 2


def test_a_response_is_kept_for_its_tenant_alone_and_only_if_it_may_be(tiny_model):
    with serving(tiny_model, api_key=["a", "b"], max_stored_response_bytes="8KiB") as server:
        ours, theirs = (server.client.with_options(api_key=key) for key in "ab")
        kept, unkept, deleted = respond(ours), respond(ours, store=False), respond(ours)
        too_large = respond(ours, metadata={"a": "b" * 9000})
        ours.responses.delete(deleted.id)
        assert not unkept.store
        assert not too_large.store
        for client, reply in ((theirs, kept), (ours, unkept), (ours, deleted), (ours, too_large)):
            for ask in (client.responses.retrieve, client.responses.delete):
                with pytest.raises(openai.NotFoundError):
                    ask(reply.id)
            with pytest.raises(openai.BadRequestError, match=r"previous_response_id .* is not found"):
                respond(client, previous_response_id=reply.id)
            with pytest.raises(openai.BadRequestError, match=r"id .* is not found"):
                respond(client, [{"type": "item_reference", "id": reply.output[0].id}])
        assert ours.responses.retrieve(kept.id) == kept


def test_a_server_that_stores_nothing_says_why(tiny_model):
    with serving(tiny_model, max_stored_response_bytes=0) as server:
        reply = respond(server.client)
        assert not reply.store
        with pytest.raises(openai.BadRequestError, match="replicas"):
            respond(server.client, previous_response_id=reply.id)


def stored(name, previous=None):
    return StoredResponse(str(name), previous, b"i" * 300, b"b" * 188)


def test_a_chain_takes_room_in_proportion_to_its_length():
    store, previous = ResponseStore(2**20), None
    for number in range(100):
        assert store.put("", previous := stored(number, previous))
    assert store.size == 100 * stored(0).size


def test_a_busy_tenant_evicts_its_own_responses():
    store = ResponseStore(10 * stored(0).size)
    store.put("quiet", stored("a"))
    for number in range(30):
        store.put("busy", stored(number))
    assert store.get("quiet", "a")
    assert [number for number in range(30) if store.get("busy", str(number))] == list(range(21, 30))


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30)), max_size=40))
def test_the_bound_counts_all_that_can_be_reached_and_nothing_outlives_its_use(actions):
    """A response may continue one that has left the store since its request came."""
    store, made = ResponseStore(6 * stored(0).size), []
    for deletes, number in actions:
        if deletes:
            store.delete("", str(number % (len(made) + 1)))
        else:
            made.append(stored(len(made), [*made, None][number % (len(made) + 1)]))
            store.put("", made[-1])
        reached = {link for one in made if store.get("", one.id) for link in one.chain()}
        assert store.size == sum(link.size for link in reached) <= store.max_bytes
