"""Which tasks a run has, and in which order they start."""

import re
from typing import NamedTuple

TIMINGS, WARM_UP = "timings", "warm-up"  # parts
LISTING = "listing its checks"  # stands for those of a module that is broken, and so is never left out
# Roughly the seconds that a task compiles on a GPU, by the first of these that its part and name match.
_COSTS = {
    r"^serve|^startup|^warm-up: (writing|the engine)|^engine": 100,
    r"^equality|^hybrids": 60,
    r"^suite": 50,
    r"^warm-up|^(kernels: attention|budgets).*(wide|latent)": 30,
    r"any (tile|batch)|^packed.*(runs|experts)|^steps|^restores|^budgets|^kernels: (attention|the range)": 15,
    r"": 3,
}


class Task(NamedTuple):
    part: str
    name: str
    needs: tuple[str, ...] = ()  # a timing's: the names of the tasks that prepare it

    def __str__(self):
        return f"{self.part}: {self.name}"

    def matches(self, phrase):
        return _words(phrase) <= _words(str(self))

    @property
    def cost(self):
        return next(cost for pattern, cost in _COSTS.items() if re.search(pattern, str(self)))


def choose(tasks, wanted, unwanted):
    """Those that may run side by side, and the timings. The longest go first, so that none is left to run alone."""
    for phrase in (*wanted, *unwanted):
        if not any(task.matches(phrase) for task in tasks):
            parts = ", ".join(dict.fromkeys(task.part for task in tasks))
            raise LookupError(f"no check has the words {phrase!r}; the parts are {parts}, and --list names all checks")
    ranks = {task: 0 for task in tasks if task.name == LISTING}
    for rank, phrase in enumerate(wanted or [""]):
        for task in tasks:
            if task.part != WARM_UP and task.matches(phrase) and not any(map(task.matches, unwanted)):
                ranks.setdefault(task, rank)
    if not ranks:
        raise LookupError("these words leave nothing to run; a warm-up runs only with its timing")
    timings = [task for task in ranks if task.part == TIMINGS]
    for timing in timings:
        for task in tasks:
            if task.part != TIMINGS and task.name in timing.needs:
                ranks.setdefault(task, ranks[timing])
    others = [task for task in ranks if task.part != TIMINGS]
    return sorted(others, key=lambda task: (ranks[task], -task.cost)), timings


def _words(text):
    return set(re.findall(r"\w+", text.lower()))
