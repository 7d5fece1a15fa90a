"""How a block is written when it leaves the pool."""

from dataclasses import replace

from kvtide.contract.layout import BlockLayout
from kvtide.contract.pages import Pages, Profile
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
    profile: Profile | None = None,
    quantizer: Quantizer | None = None,
) -> Codec:
    """Beyond raw, a quantized layout needs the model's `profile`; beyond int8, all need RoPE's `frequencies`."""
    if spec.name == "raw":
        return RawCodec(layout)
    codec = _for_float16(spec, replace(layout, format="float16"), frequencies, calibration)
    return Requantized(codec, Pages(layout, profile), quantizer) if layout.is_quantized else codec


def _for_float16(
    spec: CodecSpec, layout: BlockLayout, frequencies: Floats | None, calibration: Calibration | None
) -> Codec:
    if spec.name == "int8":
        return Int8Codec(layout)
    quality = spec.quality or CODECS[spec.name]
    assert quality and frequencies is not None
    if spec.name == "svd":
        assert calibration
        return SvdCodec(layout, frequencies, quality, calibration)
    if spec.name == "sparse":
        return SparseCodec(layout, frequencies, quality)
    return Int4Codec(layout, frequencies, quality)
