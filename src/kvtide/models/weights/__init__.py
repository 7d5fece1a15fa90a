"""The decoder's weights, with each matrix in the form that a backend gives it."""

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.layers import AttentionSpec, MlpSpec, RecurrenceSpec
from kvtide.models.operands import M
from kvtide.models.spec import ModelSpec
from kvtide.models.weights.attention import read_attention, read_latent_attention
from kvtide.models.weights.feed_forwards import read_mixture, read_mlp
from kvtide.models.weights.parts import Layer, LayerInput, Mixer, PerLayerEmbedding, Weights
from kvtide.models.weights.reader import Pack, Reader
from kvtide.models.weights.recurrences import read_recurrence, read_short_convolution

__all__ = ["Pack", "Weights", "load_weights", "read_layer"]


def load_weights(checkpoint: Checkpoint, spec: ModelSpec, pack: Pack[M], *, lazily: bool = False) -> Weights[M]:
    """`lazily` reads each layer as it is reached, for one pass only."""
    reader = Reader(checkpoint, spec, pack)
    final_gain = reader.gain(spec.names.final_norm)
    # The largest matrices go first, so that their passing copies do not come on top of all the layers.
    per_layer = _read_per_layer_embedding(reader) if spec.per_layer_size else None
    embedding, head = _read_vocabulary(checkpoint, spec, pack)
    layers = (read_layer(checkpoint, spec, pack, index) for index in range(spec.num_layers))
    return Weights(spec, embedding, layers if lazily else tuple(layers), final_gain, head, per_layer)


def _read_vocabulary(checkpoint: Checkpoint, spec: ModelSpec, pack: Pack[M]) -> tuple[M, M]:
    def read(name: str) -> Weight:
        return checkpoint.weight({name: spec.vocab_size}, spec.hidden_size)

    # As in transformers: either name serves a tied model, and two matrices that differ are not tied after all.
    embedding, head = f"model.{spec.names.embedding}.weight", "lm_head.weight"
    stored = [name for name in (embedding, head) if name in checkpoint]
    if spec.tied_embeddings and stored and (len(stored) == 1 or _equal(read(embedding), read(head))):
        shared = pack(read(stored[0]), "head")
        return shared, shared
    return pack(read(embedding), "embedding"), pack(read(head), "head")


def _equal(first: Weight, second: Weight) -> bool:
    runs = (slice(at, at + 1024) for at in range(0, first.shape[0], 1024))  # to keep the temporaries small
    return all(np.array_equal(first.floats(np.float32, rows), second.floats(np.float32, rows)) for rows in runs)


def _read_per_layer_embedding(reader: Reader[M]) -> PerLayerEmbedding[M]:
    model = reader.model
    width = model.num_layers * model.per_layer_size
    return PerLayerEmbedding(
        reader.pack(reader.weight({"embed_tokens_per_layer": model.vocab_size}, width), "embedding"),
        reader.linear({"per_layer_model_projection": width})._replace(scale=model.hidden_size**-0.5),
        np.tile(reader.gain("per_layer_projection_norm", model.per_layer_size), model.num_layers),
    )


def read_layer(checkpoint: Checkpoint, model: ModelSpec, pack: Pack[M], index: int) -> Layer[M]:
    def gains(part: object, names: tuple[str, ...]) -> tuple[Floats, ...]:
        return tuple(map(reader.gain, names[: 1 + spec.post_norms])) if part else ()

    spec = model.layers[index]
    reader = Reader(checkpoint, model, pack, f"model.layers.{index}.", spec.residual_scale)
    mixer, part, layer_input = _read_mixer(reader, index), spec.feed_forward, None
    feed_forward = (
        (read_mlp(reader, part) if isinstance(part, MlpSpec) else read_mixture(reader, part)) if part else None
    )
    if size := model.per_layer_size:
        gate, output = reader.linear({"per_layer_input_gate": size}), reader.output("per_layer_projection", size)
        layer_input = LayerInput(gate, output, reader.gain("post_per_layer_input_norm"))
    return Layer(
        gains(mixer, model.names.mixer_norms),
        mixer,
        gains(feed_forward, model.names.feed_forward_norms),
        feed_forward,
        layer_input,
        float(reader.floats("layer_scalar", 1)[0]) if spec.stream_scale else 1.0,
    )


def _read_mixer(reader: Reader[M], index: int) -> Mixer[M] | None:
    *earlier, spec = (layer.mixer for layer in reader.model.layers[: index + 1])
    if spec is None:
        return None
    if isinstance(spec, AttentionSpec):
        reader = reader.within(reader.model.names.attention)
        if spec.latent:
            return read_latent_attention(reader, spec, spec.latent, index)
        return read_attention(reader, spec, index)
    reader = reader.within(reader.model.names.recurrence)
    array = sum(len(mixer.state_arrays) for mixer in earlier if isinstance(mixer, RecurrenceSpec))
    return read_recurrence(reader, spec, array) if spec.key_dim else read_short_convolution(reader, spec, array)
