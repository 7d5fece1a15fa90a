"""Errors whose message is written for the user: what is wrong, and what to do."""


class KvtideError(Exception):
    """The command line prints these as one line, without a traceback."""


class InvalidRequestError(KvtideError, ValueError):
    """A request that can never succeed as it stands. `field` is the parameter at fault."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class OverloadedError(KvtideError):
    """The waiting queue is full; the same request may succeed later."""


class DiskFullError(KvtideError):
    """A request needed room on a disk that has none. Other requests go on."""


class KVRangeError(KvtideError):
    """The model gave a key or a value that the pool cannot hold. Other requests go on."""

    def __str__(self) -> str:
        return (
            "for this prompt the model gave a key or a value that is not finite or lies beyond ±65,504, which the KV "
            "cache cannot hold, so the reply would be wrong; check the checkpoint's weights"
        )


class StepMemoryError(KvtideError):
    """A step found no memory to work in. Its requests fail, and others go on."""


class EngineDeadError(KvtideError):
    """The engine has stopped and will answer nothing more."""


def first_line(error: BaseException) -> str:
    """Of a library's message, which may go on with advice for programmers."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
