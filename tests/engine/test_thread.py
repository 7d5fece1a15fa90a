import threading
from queue import SimpleQueue

import pytest

from kvtide.engine.thread import EngineThread
from kvtide.support.errors import EngineDeadError, InvalidRequestError, OverloadedError
from tests.engine.fake import ask, make_engine, text


class Server:
    """An engine thread whose steps wait for permission."""

    def __init__(self):
        self.events = SimpleQueue()
        self.in_step, self.may_step = threading.Event(), threading.Event()
        self.failure = None
        engine = make_engine(max_waiting_requests=2)
        self._run, engine.backend.run = engine.backend.run, self._step
        self.thread = EngineThread(engine, self.events.put, self.events.put)

    def start(self, request):
        self.thread.submit([request])
        assert self.in_step.wait(30)

    def _step(self, step):
        self.in_step.set()
        assert self.may_step.wait(30)
        if self.failure:
            raise self.failure
        return self._run(step)


@pytest.fixture
def server():
    server = Server()
    yield server
    server.may_step.set()
    server.thread.stop()


def test_an_abort_takes_effect_before_the_next_step(server):
    request = ask(text(10), 100)
    server.start(request)
    server.thread.abort(request)
    server.may_step.set()
    stats = server.thread.call(lambda engine: engine.stats).result(30)
    assert (stats.generated_tokens, stats.held_blocks) == (1, 0)


def test_a_full_queue_or_one_bad_request_refuses_the_whole_batch(server):
    server.start(ask([1], 1))
    with pytest.raises(OverloadedError, match="--max-waiting-requests"):
        server.thread.submit([ask([1]) for _ in range(3)])
    with pytest.raises(InvalidRequestError):
        server.thread.submit([ask([1]), ask([])])
    server.may_step.set()
    assert not server.thread.call(lambda engine: engine.has_work).result(30)


def test_when_the_engine_dies_everyone_who_waits_or_asks_gets_an_error(server):
    server.start(ask(text(10)))
    waiting = server.thread.call(lambda engine: None)
    server.failure = RuntimeError("bad kernel")
    server.may_step.set()
    assert "bad kernel" in str(server.events.get(timeout=30))
    with pytest.raises(EngineDeadError, match="bad kernel"):
        waiting.result(30)
    with pytest.raises(EngineDeadError):
        server.thread.submit([ask([1])])


def test_a_failing_call_harms_only_its_caller(server):
    with pytest.raises(ZeroDivisionError):
        server.thread.call(lambda engine: 1 / 0).result(30)
    assert server.thread.call(lambda engine: "alive").result(30) == "alive"
