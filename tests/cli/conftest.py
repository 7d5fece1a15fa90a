import sys

import pytest

from kvtide.cli.main import main


@pytest.fixture
def kvtide(monkeypatch, capsys):
    """Runs the command line in this process, and returns its status, output and errors."""

    def kvtide(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvtide", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return kvtide
