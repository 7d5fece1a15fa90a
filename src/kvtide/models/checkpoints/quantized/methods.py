"""Reads quantization_config, and makes matrices of the tensors that it describes."""

from collections.abc import Callable, Iterable
from pathlib import Path

from kvtide.models.checkpoints.quantized.by_column import Awq, Gptq
from kvtide.models.checkpoints.quantized.by_row import Mxfp4, Scaled
from kvtide.models.checkpoints.quantized.module import BITS, Method, Parts
from kvtide.models.checkpoints.stored import Entry
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.fields import Fields
from kvtide.support.files import read_json

_COMPRESSED_FORMATS = (
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
)


def read_method(folder: Path) -> Method | None:
    """Refuses by name what cannot be run. It needs only config.json."""
    path = folder / "config.json"
    config = Fields(read_json(path) if path.is_file() else {}, path)
    for fields in (config, config.within("text_config")):
        for name in ("quantization_config", "compression_config"):  # early compressed-tensors wrote the second
            if fields.get(name):
                fields = fields.within(name)
                return _METHODS[fields.choice("quant_method", tuple(_METHODS))](fields)
    return None


def take_weights(entries: dict[str, Entry], method: Method) -> dict[str, Weight]:
    """The quantized matrices. Their tensors leave `entries`."""
    weights, used = {}, set[str]()
    for name, entry in entries.items():
        if owner := method.owner(name, entry):
            weights[owner[0]] = method.weight(owner[0], Parts(name, owner[1], entries, used))
    for name in used:
        del entries[name]
    return weights


def _awq(fields: Fields) -> Method:
    _bits(fields, "bits", (4,))
    for name in ("version", "format"):
        _lowered(fields, name).choice(name, ("gemm",), "gemm")
    if fields.get("backend") == "llm-awq":
        raise fields.unsupported("backend", "use a model that AutoAWQ packed")
    if not fields.flag("zero_point", True):
        raise fields.unsupported("zero_point", "use an AWQ model with zero points")
    return Awq(_groups([fields], 128))


def _gptq(fields: Fields) -> Method:
    formats = {
        _lowered(fields, name).choice(name, ("gptq", "gptq_v2"), "gptq") for name in ("checkpoint_format", "format")
    }
    _refuse_any(fields, "is_marlin_format", "adapter")
    dynamic = fields.within("dynamic")  # by pattern, how some modules differ
    every = [
        fields,
        *(dynamic.within(key).with_defaults(**fields.values) for key in dynamic.values if dynamic.get(key)),
    ]
    bits = _distinct(_bits(one, "bits", BITS) for one in every)
    method = Gptq(bits, _groups(every, 128), all(one.flag("sym") for one in every), "gptq_v2" not in formats)
    if 3 in bits and method.zeros_less_one and not method.is_symmetric:
        meta = fields.within("meta")
        if "gptqmodel" in str(meta.get("quantizer")):  # its releases shift these zero points in different ways
            raise meta.unsupported("quantizer", "save an asymmetric 3-bit model in the gptq_v2 format")
    return method


def _fp8(fields: Fields) -> Method:
    fields.choice("fmt", ("e4m3",), "e4m3")
    blocks = _blocks([fields], "weight_block_size") or [(128, 128)] * ("weight_block_size" not in fields.values)
    return Scaled((), _distinct(height for height, _ in blocks), _distinct(width for _, width in blocks))


def _compressed_tensors(fields: Fields) -> Method:
    fields.choice("format", _COMPRESSED_FORMATS, "dense")
    fields.within("sparsity_config").choice("format", ("dense",), "dense")
    _refuse_any(fields, "transform_config")
    table = fields.within("config_groups")
    groups = [table.within(name) for name in table.values]
    for group in groups:
        group.choice("format", _COMPRESSED_FORMATS, "dense")
    every, bits = [group.within("weights") for group in groups if group.get("weights")], []
    for one in every:
        is_float = one.choice("type", ("int", "float"), "int") == "float"
        bits.append(_bits(one.with_defaults(num_bits=8), "num_bits", (8,) if is_float else BITS))
        one.choice("strategy", ("tensor", "channel", "group", "block"), "tensor")
        if is_float and not one.flag("symmetric", True):
            raise one.unsupported("symmetric", "use FP8 weights without zero points")
    blocks = _blocks(every, "block_structure")
    widths = _distinct([*_groups(every, -1), *(width for _, width in blocks)])
    is_asymmetric = bool(every) and not any(one.flag("symmetric", True) for one in every)
    return Scaled(_distinct(bits), _distinct(height for height, _ in blocks), widths, is_asymmetric)


def _bits(fields: Fields, name: str, supported: tuple[int, ...]) -> int:
    if (bits := fields.count(name)) not in supported:
        raise fields.unsupported(name, f"use a model with {' or '.join(map(str, supported))} bits")
    return bits


def _groups(every: Iterable[Fields], default: int) -> tuple[int, ...]:
    """-1 means a whole row, which is always on offer."""
    return _distinct(one.count("group_size", default) for one in every if one.get("group_size", default) != -1)


def _blocks(every: Iterable[Fields], name: str) -> list[tuple[int, int]]:
    blocks = []
    for fields in (one for one in every if one.get(name)):
        block = fields.get(name)
        if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
            raise fields.invalid(name, "a list of a block's rows and columns")
        blocks.append((block[0], block[1]))
    return blocks


def _refuse_any(fields: Fields, *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise fields.unsupported(name, "use a model that was quantized without it")


def _lowered(fields: Fields, name: str) -> Fields:
    return fields.replacing(**{name: value.lower()}) if isinstance(value := fields.get(name), str) else fields


def _distinct(numbers: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(numbers)))


_METHODS: dict[str, Callable[[Fields], Method]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": lambda _: Mxfp4(),
}
