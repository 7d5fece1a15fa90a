"""How a block is written when it leaves the pool."""

from collections.abc import Callable, Mapping

from kvtide.kv.codecs.base import Codec
from kvtide.kv.codecs.int8 import Int8Codec
from kvtide.kv.codecs.raw import RawCodec
from kvtide.layout import BlockLayout

CODECS: Mapping[str, Callable[[BlockLayout], Codec]] = {"raw": RawCodec, "int8": Int8Codec}
