"""How a block is written when it leaves the pool."""

from kvtide.contract.layout import BlockLayout
from kvtide.contract.step import Floats
from kvtide.kv.codecs.base import CODECS, Codec, CodecSpec
from kvtide.kv.codecs.calibration import Calibration
from kvtide.kv.codecs.int4 import Int4Codec
from kvtide.kv.codecs.int8 import Int8Codec, NestedInt8Codec
from kvtide.kv.codecs.raw import RawCodec
from kvtide.kv.codecs.sparse import SparseCodec
from kvtide.kv.codecs.svd import SvdCodec


def make_codec(
    spec: CodecSpec, layout: BlockLayout, frequencies: Floats | None = None, calibration: Calibration | None = None
) -> Codec:
    """Beyond raw, the layout must be float16: `Requantized` serves the others. Beyond int8, RoPE must be known."""
    if spec.name == "raw":
        return RawCodec(layout)
    assert not layout.is_quantized
    if spec.name == "int8":
        return Int8Codec(layout)
    quality = spec.quality or CODECS[spec.name]
    assert quality and frequencies is not None
    if spec.name == "svd":
        assert calibration
        return SvdCodec(layout, frequencies, quality, calibration)
    return (SparseCodec if spec.name == "sparse" else Int4Codec)(layout, frequencies, quality)


def make_compacted_codec(codec: Codec, layout: BlockLayout) -> Codec:
    """What stands in for a tier's codec once a sequence has dropped rows, in a pool of this layout.

    A packed page may be any head's and its rows from anywhere, so neither RoPE nor a calibration can be undone.
    """
    return RawCodec(layout) if codec.is_lossless or layout.is_quantized else NestedInt8Codec(layout)
