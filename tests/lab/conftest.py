import json
import sys
from dataclasses import dataclass
from functools import partial

import pytest

from kvtide.cli.main import main
from tests.lab.scripted import ScriptedServer


@dataclass
class Finished:
    status: int
    out: str
    err: str
    result: dict | None

    @property
    def runs(self):
        return {run["name"]: run for run in self.result["runs"]}

    @property
    def rows(self):
        return {row["name"]: row for row in self.result["rows"]}


@pytest.fixture
def kvtide(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder and home, with `--json save` if that is given."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KVTIDE_API_KEY", raising=False)
    monkeypatch.setenv("KVTIDE_HOME", str(tmp_path / "home"))

    def run(command, *arguments, save=None):
        saving = ["--json", save] if save else []
        if command == "train-dms":  # its tuning of the process would outlast the test
            monkeypatch.setattr("kvtide.lab.dms.training._tune_process", lambda: None)
        monkeypatch.setattr(sys, "argv", ["kvtide", command, *saving, *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        result = json.loads((tmp_path / save).read_text()) if save and (tmp_path / save).exists() else None
        return Finished(ended.value.code, *capsys.readouterr(), result)

    return run


@pytest.fixture
def bench(kvtide):
    return partial(kvtide, "bench", save="result.json")


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        yield server
