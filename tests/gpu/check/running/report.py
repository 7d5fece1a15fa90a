"""The results: a line each as they come, and one JSON file that is whole at any moment."""

import json
import time
from collections import Counter
from typing import NamedTuple

FORMAT, VERSION = "kvtide-gpu-check", 1


class Target(NamedTuple):
    """For an H200 and an 8B Llama's shape."""

    value: float
    before: float | None = None  # what 0.1.0 measured there
    is_ceiling: bool = False

    def is_met_by(self, value):
        return value <= self.value if self.is_ceiling else value >= self.value


class Figure(NamedTuple):
    key: str  # the same at every size
    name: str
    value: float
    unit: str
    note: str = ""


class Profile(NamedTuple):
    name: str
    launches: float  # of kernels, in one step
    milliseconds: float  # that they take together
    kernels: list[dict]  # the costliest, each with those two and its name


class Compiled(NamedTuple):
    kernel: str
    key: str  # in Triton's cache
    seconds: float


class Report:
    def __init__(self, path, header, tasks, targets, is_judged):
        """Figures that are not judged still stand beside their targets."""
        self._path, self._targets, self._is_judged, self._start = path, targets, is_judged, time.monotonic()
        self._checks = {
            task: {"part": task.part, "name": task.name, "status": "unfinished", "compiled": []} for task in tasks
        }
        self._file = {"format": FORMAT, "version": VERSION, **header, "is_finished": False, "seconds": 0}
        self._file |= {"figures": [], "profiles": [], "checks": list(self._checks.values())}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")  # fails for a folder, before anything is left beside it
        self._save()

    def add(self, task, result):
        match result:
            case Figure():
                self._add_figure(result)
            case Profile():
                self._add_profile(result)
            case Compiled():
                self._checks[task]["compiled"].append(result._asdict())
                return
            case _:
                self._add_ending(task, result)
        self._save()

    def finish(self):
        """Returns whether every check passed or was skipped."""
        counts = Counter(check["status"] for check in self._checks.values())
        missed = [figure["name"] for figure in self._file["figures"] if figure["is_met"] is False]
        self._file["is_finished"] = True
        self._save()
        for task, check in self._checks.items():
            if check["status"] in ("failed", "unfinished"):
                _say(check["status"].upper(), task)
        if counts["unfinished"]:
            print("The time ran out; raise --checks-for.")
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        tally += f"; {len(missed)} targets missed" * self._is_judged
        print(f"{tally}, in {self._file['seconds']:.0f} s. The results are in {self._path}.", flush=True)
        return not counts["failed"] and not counts["unfinished"]

    def _add_ending(self, task, ending):
        times = {"seconds": ending.seconds, "cpu_seconds": ending.cpu_seconds, "ended_at": self._seconds()}
        self._checks[task] |= ending._asdict() | {name: round(value, 2) for name, value in times.items()}
        if ending.status == "failed":
            _say("FAILED", f"{task}\n{ending.detail}")
        elif ending.status != "unfinished":
            _say(ending.status, f"{task}, {ending.detail}" if ending.detail else f"{task} ({ending.seconds:.0f} s)")

    def _add_figure(self, figure):
        target, line = self._targets.get(figure.key), f"{figure.name}: {_shown(figure.value)} {figure.unit}"
        is_met = bool(target.is_met_by(figure.value)) if target and self._is_judged else None
        fields = {"value": float(figure.value), "target": target and target._asdict(), "is_met": is_met}
        self._file["figures"].append(figure._asdict() | fields)
        aim = target and f"target {'at most ' * target.is_ceiling}{_shown(target.value)}"
        remarks = "; ".join(filter(None, (aim, figure.note)))
        _say({True: "met", False: "MISSED", None: "measured"}[is_met], line + f" ({remarks})" * bool(remarks))

    def _add_profile(self, profile):
        self._file["profiles"].append(profile._asdict())
        _say("profile", f"{profile.name}: {profile.launches:g} launches, {profile.milliseconds:.2f} ms")
        for kernel in profile.kernels:
            _say("", f"{kernel['milliseconds']:8.3f} ms {kernel['launches']:5g} x {kernel['name'][:90]}")

    def _seconds(self):
        return time.monotonic() - self._start

    def _save(self):
        self._file["seconds"] = round(self._seconds(), 1)
        partial = self._path.with_name(self._path.name + ".partial")
        partial.write_text(json.dumps(self._file) + "\n")
        partial.replace(self._path)


def _shown(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _say(verdict, text):
    print(f"{verdict:8} {text}", flush=True)
