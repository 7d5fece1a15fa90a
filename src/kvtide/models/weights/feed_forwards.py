"""The weights of MLPs and of experts."""

import numpy as np

from kvtide.models.checkpoints.weight import Tensor, Weight
from kvtide.models.layers import ExpertsSpec, MlpSpec
from kvtide.models.operands import Experts, Linear, M, Mlp
from kvtide.models.weights.parts import BranchGains, Mixture
from kvtide.models.weights.reader import Reader, runs
from kvtide.support.errors import KvtideError


def read_mlp(reader: Reader[M], spec: MlpSpec) -> Mlp[M]:
    *gate_up, down = spec.names
    first = reader.linear(dict.fromkeys(gate_up, _first_rows(spec) // len(gate_up)), spec.mlp_bias, spec.activation)
    return Mlp(spec, first, reader.output(down, spec.size, spec.mlp_bias))


def read_mixture(reader: Reader[M], spec: ExpertsSpec) -> Mixture[M]:
    hidden = reader.model.hidden_size
    router, *gate_up, down = max(
        spec.spellings, key=lambda names: reader.prefix + names[-1].format(0) in reader.checkpoint
    )
    router = router.removesuffix(".weight")
    beside = reader.within(router.partition(".")[0])
    width, rows = spec.latent_size or hidden, _first_rows(spec)
    order = np.concatenate(runs(1, 1, times=spec.size)) if spec.interleaved else np.arange(rows)
    biases = [
        reader.floats(f"{name}_bias", spec.count, size) if spec.expert_bias else None
        for name, size in ((gate_up[0], rows), (down, width))
    ]
    experts = Experts(
        spec,
        reader.linear({router: spec.count}, spec.expert_bias, "exact"),
        reader.rows_of(_stacked(reader, spec, gate_up, rows, width), biases[0], order, spec.activation),
        Linear(
            reader.pack(_stacked(reader, spec, [down], width, spec.size), "output"),
            biases[1],
            spec.routed_scale * (1 if spec.latent_size else reader.residual_scale),
        ),
        reader.floats(f"{router}.e_score_correction_bias", spec.count) if spec.sigmoid_scores else None,
        beside.floats("per_expert_scale", spec.count) if spec.own_norms else None,
    )
    latent = gains = None
    if spec.latent_size:
        narrow = beside.linear({"fc1_latent_proj": width}, spec.latent_bias)
        latent = narrow, beside.output("fc2_latent_proj", width, spec.latent_bias)
    if spec.own_norms:
        names = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm_1"
        gains = BranchGains(beside.floats("scale", hidden) * np.float32(hidden**-0.5), *map(reader.gain, names))
    shared = read_mlp(reader, spec.shared_mlp) if spec.shared_mlp else None
    shared_gate = beside.linear({"shared_expert_gate": 1}, role="exact") if spec.shared_gate else None
    return Mixture(experts, shared, shared_gate, latent, gains)


def _first_rows(spec: MlpSpec | ExpertsSpec) -> int:
    return spec.size if spec.activation == "relu2" else 2 * spec.size


def _stacked(reader: Reader[M], spec: ExpertsSpec, names: list[str], rows: int, columns: int) -> Weight:
    checkpoint, names = reader.checkpoint, [reader.prefix + name for name in names]
    if "{}" in names[0]:
        parts = {name.format(expert): rows // len(names) for expert in range(spec.count) for name in names}
        return checkpoint.weight(parts, columns).regroup(spec.count, rows)
    if not spec.interleaved:
        return checkpoint.weight({names[0]: spec.count}, rows, columns)
    if (blocks := f"{names[0]}_blocks") in checkpoint:  # quantized, with rows for outputs
        return checkpoint.weight({blocks: spec.count}, rows, columns)
    stored = checkpoint.weight({names[0]: spec.count}, columns, rows)
    if stored.is_quantized:
        raise KvtideError(f"{checkpoint.path}: {names[0]} is quantized along its outputs; use the model in MXFP4")

    def transposed() -> Tensor:
        return np.ascontiguousarray(stored.values.swapaxes(1, 2))

    return Weight.computed(f"{names[0]}.T", (spec.count, rows, columns), stored.float_type, transposed).holding()
