"""How a block is written when it leaves the pool."""

from dataclasses import replace

from kvtide.contract.layout import BlockLayout
from kvtide.contract.pages import ChannelStats, Pages
from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import CODECS, Codec, CodecSpec
from kvtide.kv.codecs.calibration import Calibration
from kvtide.kv.codecs.int4 import Int4Codec
from kvtide.kv.codecs.int8 import Int8Codec
from kvtide.kv.codecs.raw import RawCodec
from kvtide.kv.codecs.requantized import Quantizer, Requantized
from kvtide.kv.codecs.sparse import SparseCodec
from kvtide.kv.codecs.svd import SvdCodec


def make_codec(
    spec: CodecSpec,
    layout: BlockLayout,
    frequencies: Floats | None = None,
    calibration: Calibration | None = None,
    stats: ChannelStats | None = None,
    quantizer: Quantizer | None = None,
) -> Codec:
    """Beyond raw, a quantized layout needs the model's `stats`; beyond int8, all need RoPE's `frequencies`."""
    if spec.name == "raw":
        return RawCodec(layout)
    halves, quality = replace(layout, format="float16"), spec.quality or CODECS[spec.name]
    codec: Codec
    if spec.name == "int8":
        codec = Int8Codec(halves)
    elif spec.name == "svd":
        assert quality and frequencies is not None and calibration
        codec = SvdCodec(halves, frequencies, quality, calibration)
    else:
        assert quality and frequencies is not None
        codec = (SparseCodec if spec.name == "sparse" else Int4Codec)(halves, frequencies, quality)
    return Requantized(codec, Pages(layout, stats), quantizer) if layout.is_quantized else codec
