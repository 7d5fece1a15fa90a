"""A file's tensors under transformers' names and in its orders: the converter's work, undone.

Rows and columns are only put in another order, so no quantized value changes.
"""

import re
from pathlib import Path

import numpy as np

from kvtide.models.checkpoints.gguf.config import read_config, read_metadata
from kvtide.models.checkpoints.gguf.metadata import Metadata
from kvtide.models.checkpoints.gguf.mixers import show_mixer
from kvtide.models.checkpoints.gguf.rope import DIVISORS
from kvtide.models.checkpoints.gguf.view import View, transposed
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.families import read_model
from kvtide.models.layers import ExpertsSpec, LayerSpec, MlpSpec
from kvtide.support.errors import KvtideError

_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


def read_tensors(path: Path) -> tuple[list[Path], dict[str, Weight]]:
    """With all of the model's parts."""
    metadata = read_metadata(path)
    model = read_model(read_config(metadata))
    view, vocabulary = View(metadata, model), (model.vocab_size, model.hidden_size)
    view.used.add(DIVISORS)
    view.rename(f"{model.names.embedding}.weight", "token_embd.weight", *vocabulary)
    view.gain(model.names.final_norm, "token_embd_norm" if metadata.architecture == "lfm2" else "output_norm")
    if not model.tied_embeddings:
        view.shown["lm_head.weight"] = view.stored("output.weight", *vocabulary)
    if width := model.num_layers * model.per_layer_size:
        view.rename("embed_tokens_per_layer.weight", "per_layer_token_embd.weight", model.vocab_size, width)
        view.linear("per_layer_model_projection", "per_layer_model_proj", width)
        view.gain("per_layer_projection_norm", "per_layer_proj_norm", model.per_layer_size)
    for index, layer in enumerate(model.layers):
        _show_layer(view.of_layer(index), layer)
    _check_all_used(metadata, view.used)
    return list(metadata.file.parts), view.shown


def _check_all_used(metadata: Metadata, used: set[str]) -> None:
    """A model that ran without one of its tensors would be wrong, and nothing would say so."""
    for name, tensor in metadata.file.tensors.items():
        if name not in used and not ((match := _IN_LAYER.match(name)) and int(match[1]) >= metadata.num_layers):
            raise KvtideError(
                f"{tensor.path}: the tensor {name} is not supported in a {metadata.architecture} model; "
                "use a file or a model without it"
            )


def _show_layer(view: View, spec: LayerSpec) -> None:
    names = view.model.names
    view.skip("attn_rot_embd")
    if spec.mixer:
        view.gain(names.mixer_norms[0], "attn_norm")
        show_mixer(view, spec.mixer)
    if spec.feed_forward:
        norm = next((name for name in ("ffn_norm", "post_attention_norm") if view.has(name)), "ffn_norm")
        view.gain(names.feed_forward_norms[0], norm if spec.mixer else "attn_norm")
    if isinstance(spec.feed_forward, MlpSpec):
        _show_mlp(view, spec.feed_forward)
    elif spec.feed_forward:
        _show_experts(view, spec.feed_forward)
    if spec.post_norms:
        view.gain(names.mixer_norms[1], "post_attention_norm")
        view.gain(names.feed_forward_norms[1], "post_ffw_norm")
    if size := view.model.per_layer_size:
        view.linear("per_layer_input_gate", "inp_gate", size)
        view.output("per_layer_projection", "proj", size)
        view.gain("post_per_layer_input_norm", "post_norm")
    if spec.stream_scale:
        view.rename("layer_scalar", "layer_output_scale.weight", 1)


def _show_mlp(view: View, spec: MlpSpec, ending: str = "") -> None:
    *first, down = spec.names
    stored = [f"ffn_{name}{ending}" for name in _first_projections(spec)]
    if len(first) < len(stored):
        view.show(f"{first[0]}.weight", Weight.join([view.matrix(name, spec.size) for name in stored]))
    else:
        for name, own in zip(first, stored, strict=True):
            view.linear(name, own, spec.size, has_bias=spec.mlp_bias)
    view.output(down, f"ffn_down{ending}", spec.size, spec.mlp_bias)


def _show_experts(view: View, spec: ExpertsSpec) -> None:
    router, first, down = next(names for names in spec.spellings if "{}" not in names[-1])
    router, hidden = router.removesuffix(".weight"), view.model.hidden_size
    beside, width = view.within(router.partition(".")[0]), spec.latent_size or hidden
    view.linear(router, "ffn_gate_inp", spec.count, has_bias=spec.expert_bias)
    if view.has("ffn_gate_up_exps"):
        inputs = view.stored("ffn_gate_up_exps.weight", spec.count, 2 * spec.size, width)
    else:
        inputs = Weight.join([_stacked(view, name, spec.count, spec.size, width) for name in _first_projections(spec)])
    outputs = _stacked(view, "down", spec.count, width, spec.size)
    if spec.interleaved:  # as in MXFP4 checkpoints, whose rows are outputs too
        view.show(f"{first}_blocks", inputs.take(transposed(2, spec.size)))
        view.show(f"{down}_blocks", outputs)
        gate, up = (view.stored(f"ffn_{name}_exps.bias", spec.count, spec.size) for name in ("gate", "up"))
        view.compute(f"{first}_bias", (spec.count, 2 * spec.size), lambda: np.stack([gate.values, up.values], axis=2))
        view.rename(f"{down}_bias", "ffn_down_exps.bias", spec.count, width)
    else:
        view.show(first, inputs)
        view.show(down, outputs)
    if spec.sigmoid_scores:
        view.rename(f"{router}.e_score_correction_bias", "exp_probs_b.bias", spec.count)
    if spec.latent_size:
        beside.linear("fc1_latent_proj", "ffn_latent_down", width, has_bias=spec.latent_bias)
        beside.output("fc2_latent_proj", "ffn_latent_up", width, spec.latent_bias)
    if spec.own_norms:
        beside.rename("scale", "ffn_gate_inp.scale", hidden)
        beside.rename("per_expert_scale", "ffn_down_exps.scale", spec.count)
        for norm in ("pre_{}_2", "post_{}_1", "post_{}_2"):
            view.gain(norm.format("feedforward_layernorm"), norm.format("ffw_norm"))
    if spec.shared_mlp:
        _show_mlp(view, spec.shared_mlp, "" if spec.own_norms else "_shexp")
    if spec.shared_gate:
        beside.linear("shared_expert_gate", "ffn_gate_inp_shexp", 1)


def _stacked(view: View, name: str, count: int, rows: int, columns: int) -> Weight:
    if not view.has(f"ffn_{name}.0"):
        return view.stored(f"ffn_{name}_exps.weight", count, rows, columns)
    # Mixtral's first files have a tensor for each expert.
    experts = [view.matrix(f"ffn_{name}.{expert}", rows, columns) for expert in range(count)]
    return Weight.join(experts).regroup(count, rows)


def _first_projections(spec: MlpSpec | ExpertsSpec) -> tuple[str, ...]:
    return ("up",) if spec.activation == "relu2" else ("gate", "up")
