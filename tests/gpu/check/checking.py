"""Finds the checks: each module here that has `checks(device)` is a part, and yields names and functions."""

import traceback
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from tests.gpu.check.rig import open_any_device
from tests.gpu.check.running.plan import LISTING

MODULES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))


def find_checks(device):
    """Each one's part, name and function. A module that is broken is one check that fails."""
    for part in MODULES:
        try:
            found = list(getattr(import_module(f"{__package__}.{part}"), "checks", lambda _: ())(device))
        except Exception as error:
            found = [(LISTING, partial(_raise, error))]
        yield from ((part, name, check) for name, check in found)


def run_check(device_name, name):
    """In this process. Returns its traceback if it fails."""
    try:
        _by_name(device_name)[name]()
    except Exception:
        return traceback.format_exc()
    return None


@cache
def _by_name(device_name):
    return {name: check for _, name, check in find_checks(open_any_device(device_name))}


def _raise(error):
    raise error
