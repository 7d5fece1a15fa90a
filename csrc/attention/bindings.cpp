// The methods of _native.Model that are about attention and its pages.
#include "../bindings.h"

namespace kvtide {
namespace {

// The bits of a key's numbers and of a value's, the profile and the turns.
using Coding = std::tuple<int, int, Array<const float, 4>, Array<const float, 2>>;

int add_group(BoundModel& model, int layers, int heads, int kv_heads, int head_dim, const FloatArray& frequencies,
              float rope_factor, int trained_length, const std::optional<Coding>& coding,
              const std::vector<bool>& uses_rope, bool is_latent, bool share_pages, bool may_round) {
  Shape shape{layers, heads, kv_heads, head_dim, 16, 16, is_latent};
  Rope rope{copy<float>(frequencies), rope_factor, trained_length};
  GroupSettings settings{share_pages, {}, uses_rope, may_round};
  if (coding) {
    const auto& [key_bits, value_bits, profile, turns] = *coding;
    shape.key_bits = key_bits, shape.value_bits = value_bits;
    settings.profile = copy<float>(profile), rope.turns = copy<float>(turns);
  }
  return model.add_group(shape, std::move(rope), std::move(settings));
}

int attend(BoundModel& model, int qkv, int layer, int window, const FloatArray& query_gain, const FloatArray& key_gain,
           std::optional<float> scale, std::optional<std::tuple<float, int>> position_scaling, int group,
           const std::optional<FloatArray>& sinks, bool value_norm, bool has_keys, std::optional<bool> uses_rope) {
  QueryScaling scaling{scale};
  if (position_scaling) std::tie(scaling.beta, scaling.period) = *position_scaling;
  return model.attend(qkv, {group, layer, window, copy<float>(query_gain), copy<float>(key_gain), scaling,
                            sinks ? copy<float>(*sinks) : std::vector<float>(), value_norm, has_keys, uses_rope});
}

void move_rows(BoundModel& model, const Array<const int64_t>& sources, const Array<const int64_t>& targets) {
  const auto from = copy<int64_t>(sources), to = copy<int64_t>(targets);
  without_gil([&] { model.move_rows(from, to); });
}

void quantize_block(BoundModel& model, const Array<const uint16_t>& halves, int first_position,
                    const Array<uint16_t>& block, int group) {
  without_gil([&] {
    model.quantize_block(group, {halves.data(), halves.size()}, first_position, {block.data(), block.size()});
  });
}

}  // namespace

void bind_attention(nb::class_<BoundModel>& model_class) {
  model_class
      .def("add_group", add_group, "layers"_a, "heads"_a, "kv_heads"_a, "head_dim"_a, "frequencies"_a,
           "rope_factor"_a = 1.0f, "trained_length"_a = INT32_MAX, "coding"_a = nb::none(), "uses_rope"_a = nb::tuple(),
           "is_latent"_a = false, "share_pages"_a = true, "may_round"_a = false)
      .def("attend", attend, "qkv"_a, "layer"_a, "window"_a, "query_gain"_a, "key_gain"_a, "scale"_a = nb::none(),
           "position_scaling"_a = nb::none(), "group"_a = 0, "sinks"_a = nb::none(), "value_norm"_a = false,
           "has_keys"_a = true, "uses_rope"_a = nb::none())
      .def("set_overflow", [](BoundModel& model, int first, int end) { model.set_overflow(first, end); })
      .def("move_rows", move_rows)
      .def("note_write", [](BoundModel& model, int block) { model.note_write(block); })
      .def("note_copy", [](BoundModel& model, int source, int target) { model.note_copy(source, target); })
      .def("sketch_bytes", [](BoundModel& model) { return model.sketch_bytes(); })
      .def("quantize_block", quantize_block, "halves"_a, "first_position"_a, "block"_a.noconvert(), "group"_a = 0);
}

}  // namespace kvtide
