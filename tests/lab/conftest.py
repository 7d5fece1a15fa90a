import json
import sys
from dataclasses import dataclass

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


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs `kvtide bench` in an empty folder, saving to `save`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KVTIDE_API_KEY", raising=False)

    def run(*arguments, save="result.json"):
        saving = ["--json", save] if save else []
        monkeypatch.setattr(sys, "argv", ["kvtide", "bench", *saving, *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        result = json.loads((tmp_path / save).read_text()) if save and (tmp_path / save).exists() else None
        return Finished(ended.value.code, *capsys.readouterr(), result)

    return run


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        yield server
