import io
import re
import socket
import sys

import pytest

from kvtide.cli.main import main
from tests.server.agents import script
from tests.server.harness import serving, url_of

FIGURES = r"\[(\d+) of (\d+) prompt tokens cached; first token after [\d.]+ s; (\d+) written"


@pytest.fixture
def chat(monkeypatch, capsys):
    def chat(typed, *arguments):
        monkeypatch.setattr(sys, "argv", ["kvtide", "chat", "--temperature", "0", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return chat


def test_a_model_and_a_server_say_the_same_and_show_what_was_cached(chat, tiny_model):
    typed = "\ufeff" + "When is the tide? " * 9 + "\r\n\nAnd then?\n/clear\nHi\n/exit\nUnheard\n"
    with serving(tiny_model, api_key="k") as server:
        remote = chat(typed, "--url", f"{server.url}/v1/", "--api-key", "k", "--max-tokens", 6)
        assert "--api-key" in chat("", "--url", server.url)[2]
    local = chat(typed, tiny_model, "--kv-cache-memory-bytes", "4MiB", "--max-tokens", 6)
    assert local[:2] == remote[:2] == (0, local[1])
    assert re.findall(FIGURES, local[2]) == re.findall(FIGURES, remote[2])
    first, second, cleared = ([*map(int, figures)] for figures in re.findall(FIGURES, local[2]))
    assert first[0] == cleared[0] == 0 < second[0]
    assert cleared[1] < first[1] < second[1]


def test_a_reply_cannot_steer_the_terminal_and_its_reasoning_goes_aside(chat, server):
    script(server, "<think>Hm</think>a\x1b[2Jb")
    _, output, notes = chat("Hi\n", "--url", server.url)
    assert (output, "Hm" in notes) == ("a[2Jb\n", True)


def test_each_failure_is_one_line_that_says_what_to_do(chat, server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for typed, arguments, advice in (
            ("", ["--url", url_of(deaf)], "kvtide serve MODEL"),
            ("", ["--url", "ftp://127.0.0.1"], "--url must look like"),
            ("", ["--url", server.url, "--threads", 1], "--threads is for loading"),
            ("Hi\n", ["other", "--url", server.url], "does not exist"),
            ("tide " * 9000, ["--url", server.url], "maximum context length"),
        ):
            status, _, notes = chat(typed, *arguments)
            assert status == 1
            assert re.fullmatch(f"kvtide: .*{advice}.*", notes.splitlines()[-1])
