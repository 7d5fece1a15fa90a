"""`make gpu-check`: proves the torch backend on a GPU, and measures it. See docs/guides/gpu.md.

The engine imports a few small libraries for checkpoints, stored records and traces, none of which this check uses. On
a machine that lacks them they are replaced by modules that fail, by name, if anything does use them.
"""

import sys
from importlib.util import find_spec
from types import ModuleType

_SMALL = "ml_dtypes", "orjson", "psutil", "safetensors", "webencodings", "xxhash", "zstandard"
ABSENT = [name for name in _SMALL if not find_spec(name)]


class _Absent(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_, **__):
            raise ModuleNotFoundError(f"{self.__name__} is not installed, and {name} was needed after all")

        return type(name, (Exception,), {"__init__": refuse})


for _name in [*ABSENT, *["safetensors.numpy"] * ("safetensors" in ABSENT)]:
    sys.modules[_name] = _Absent(_name)
