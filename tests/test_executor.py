import threading
from functools import partial

import pytest

from kvtide.support.executor import FairExecutor


def test_a_tenant_that_fills_its_threads_leaves_some_and_the_others_take_turns():
    executor, release, order = FairExecutor("test", 1), threading.Event(), []
    held = [executor.submit("a", partial(release.wait, 60)) for _ in range(3)]
    assert executor.submit("b", lambda: "at once").result(60) == "at once"
    go = threading.Event()
    executor.submit("b", partial(go.wait, 60))
    jobs = [executor.submit(tenant, partial(order.append, tenant)) for tenant in "cccdd"]
    go.set()
    for job in jobs:
        job.result(60)
    assert "".join(order) == "cdcdc"
    assert not any(job.done() for job in held)
    release.set()
    with pytest.raises(ZeroDivisionError):
        executor.submit("a", lambda: 1 / 0).result(60)
