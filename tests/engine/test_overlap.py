"""The next decoding step is submitted while the last one runs."""

import pytest

from tests.engine.fake import Client, ask, make_engine, solo, text


@pytest.mark.parametrize(
    ("fields", "num_ahead"),
    [({}, 68), ({"temperature": 1, "seed": 3, "n": 2, "logit_bias": {3: 1}}, 68), ({"frequency_penalty": 1}, 0)],
)
def test_steps_overlap_unless_a_draw_depends_on_the_one_before(fields, num_ahead):
    request = ask(text(20), 70, **fields)
    client = Client(make_engine(overlaps=True)).run(request)
    assert client.is_right(request)
    assert client.engine.backend.num_ahead == num_ahead


class SixthIsForced:
    stopped, stop_string, count = False, None, 0
    forced_token = property(lambda self: 3 if self.count == 5 else None)
    num_unforced = property(lambda self: 5 - self.count if self.count <= 5 else 99)
    flush, take = str, lambda self: ([], 0)

    def push(self, token, may_stop):
        self.count += 1
        return ""


def test_no_step_runs_ahead_into_a_token_that_a_reader_forces():
    request = ask(text(20), 12)
    request.new_reader = SixthIsForced
    client = Client(make_engine(overlaps=True)).run(request)
    assert client.tokens(request)[5] == 3
    assert client.engine.backend.num_ahead > 5


@pytest.mark.parametrize("ending", ["stop", "abort"])
def test_a_sequence_that_ends_under_a_submitted_step_gets_nothing_of_it(ending):
    stays, whole = ask(text(30, 1), 40), ask(text(30), 40)
    tokens = solo(whole).tokens(whole)
    ends = ask(text(30), 40, stop_token_ids=[tokens[4]] * (ending == "stop"))
    client = Client(make_engine(overlaps=True))
    client.add(stays, ends)
    client.step(5)
    client.engine.abort(ends)
    late = ask(text(60, 2))
    client.run(late)
    assert client.tokens(ends) == tokens[: tokens.index(tokens[4]) + 1 if ending == "stop" else 5]
    assert client.is_right(stays) and client.is_right(late)
    assert client.finish_order.index(late) < client.finish_order.index(stays)
