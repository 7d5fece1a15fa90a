import sys
from contextlib import ExitStack, closing
from urllib.parse import urlencode

import pytest

from kvtide.cli.main import main
from kvtide.kv.tiers import open_tier


@pytest.fixture
def cache(monkeypatch, capsys):
    """Runs the command, and returns its status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvtide", "cache", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def opened():
    """Opens tiers, and closes them after the test."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(open_tier(url)))


@pytest.fixture
def url_of(request, tmp_path):
    """The URL of this test's own store of a kind, with the given options."""

    def url_of(kind, **options):
        if kind == "redis":
            return request.getfixturevalue("redis_server").url(**options)
        if kind == "s3":
            return request.getfixturevalue("s3_server").url(prefix=f"{tmp_path.parent.name}/{tmp_path.name}", **options)
        return ("memory://?" if kind == "memory" else f"{tmp_path.as_uri()}?") + urlencode(options)

    return url_of
