"""A stand-in for a GPU on which work is done as late as the events allow, or as early, or when the test says."""

from collections import deque

import torch

from kvtide.backends.torch.devices.base import Device, InlineStream


class LateEvent:
    def __init__(self, stream):
        self._stream, self._is_done = stream, False

    def finish(self):
        self._is_done = True

    def query(self):
        return self._is_done

    def synchronize(self):
        while not self._is_done:
            self._stream.advance()


class LateStream(InlineStream):
    def __init__(self, is_late):
        self.is_late = is_late
        self.queue = deque()
        self._is_running = False

    def submit(self, work):
        if self._is_running:  # from within a step, whose turn has come
            work()
            return
        self.queue.append(work)
        while self.queue and not self.is_late:
            self.advance()

    def record(self):
        event = LateEvent(self)
        self.submit(event.finish)
        return event

    def wait(self, event):
        self.submit(event.synchronize)

    def advance(self):
        assert not self._is_running, "the streams wait for each other"
        self._is_running = True
        try:
            self.queue.popleft()()
        finally:
            self._is_running = False


class LateDevice(Device):
    """`late` names the streams that lag. For one thread only, unless none does."""

    uuid = "GPU-0"

    def __init__(self, late=("compute", "copies"), total_bytes=2**30, taken_bytes=0, step_bytes=2**20):
        super().__init__()
        self.name, self.is_gpu = "Late GPU", True
        if late:
            self.compute, self.copies = LateStream("compute" in late), LateStream("copies" in late)
        self._total_bytes, self._taken_bytes, self._step_bytes = total_bytes, taken_bytes, step_bytes

    def memory(self, num_bytes):
        if num_bytes > self._total_bytes - self._taken_bytes:
            raise torch.OutOfMemoryError
        return super().host_memory(num_bytes)

    def free_and_total_bytes(self):
        return self._total_bytes - self._taken_bytes, self._total_bytes

    def peak_bytes(self, work):
        work()
        return self._step_bytes
