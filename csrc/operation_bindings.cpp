// The methods of Model that pack weights and record operations, but for attention's.
#include "bindings.h"

namespace kvtide {
namespace {

using Numbers = std::vector<int>;
using AnyFloats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Places = Array<const int32_t, 2>;
using InputTuple = std::tuple<int, FloatArray>;
using ActivationTuple = std::tuple<int, float, float>;
using ProjectionTuple = std::tuple<Numbers, AnyFloats, float>;
using RoutingTuple = std::tuple<int, bool, bool, int, int>;
using SchemeTuple = std::tuple<int, int, int, int, int, bool, bool, bool, bool>;
using CodesTuple = std::tuple<ByteArray, ByteArray, ByteArray, ByteArray, ByteArray, ByteArray>;

Format to_format(int code) {
  require(code >= 0 && code <= int(Format::kW8a8), "there is no such format");
  return Format(code);
}

size_t count_inputs(const MatrixArray& rows, int source) {
  const size_t element = to_format(source) == Format::kFloat32 ? 4 : 2;
  require(rows.shape(1) % element == 0 && reinterpret_cast<uintptr_t>(rows.data()) % element == 0,
          "a matrix's rows must hold whole, aligned numbers");
  return rows.shape(1) / element;
}

Activation to_activation(const ActivationTuple& given) {
  const auto [kind, alpha, limit] = given;
  return {Activation::Kind(kind), alpha, limit};
}

Projection to_projection(const ProjectionTuple& given) {
  const auto& [matrices, bias, scale] = given;
  return {matrices, copy<float>(bias), scale};
}

Input to_input(const InputTuple& given) { return {std::get<0>(given), copy<float>(std::get<1>(given))}; }

int add_matrix(BoundModel& model, const MatrixArray& rows, int source, bool gated, int format,
               const FloatArray& smoothing) {
  const size_t inputs = count_inputs(rows, source);
  const std::vector<float> factors = copy<float>(smoothing);
  return without_gil([&] {
    return model.add_matrix({Format(source), rows.data()}, rows.shape(0), inputs, gated, to_format(format), factors);
  });
}

int add_table(BoundModel& model, const MatrixArray& rows, int source) {
  const size_t inputs = count_inputs(rows, source);
  return model.add_table({Format(source), model.tables.emplace_back(rows).data()}, rows.shape(0), inputs);
}

Scheme to_scheme(const SchemeTuple& given) {
  const auto [bits, group, levels, scale_type, zero, has_zeros, has_factors, has_offsets, pairs_factors] = given;
  return {bits, group, Levels(levels), ScaleType(scale_type), zero, has_zeros, has_factors, has_offsets, pairs_factors};
}

int add_codes(BoundModel& model, const SchemeTuple& scheme, size_t rows, size_t inputs, bool gated,
              const IntArray& order) {
  return model.add_codes(to_scheme(scheme), rows, inputs, gated, copy<int32_t>(order));
}

size_t packed_bytes(BoundModel& model, const SchemeTuple& scheme, size_t rows, size_t inputs, bool gated) {
  return model.packed_bytes(to_scheme(scheme), rows, inputs, gated);
}

void pack_rows(BoundModel& model, const SchemeTuple& scheme, size_t inputs, bool gated, const CodesTuple& codes,
               const Array<uint8_t>& target) {
  const CodeArrays arrays =
      std::apply([](const auto&... own) { return CodeArrays{{own.data(), own.size()}...}; }, codes);
  without_gil([&] { model.pack_codes(to_scheme(scheme), inputs, gated, arrays, {target.data(), target.size()}); });
}

void place_codes(BoundModel& model, int matrix, const ByteArray& data) {
  model.place_codes(matrix, {model.packed_codes.emplace_back(data).data(), data.size()});
}

int norm(BoundModel& model, int x, const FloatArray& gain, int run, float epsilon) {
  return model.norm(x, copy<float>(gain), run, epsilon);
}

int linear(BoundModel& model, int x, const FloatArray& gain, int matrix, const FloatArray& bias, int residual,
           float scale, const ActivationTuple& activation) {
  return model.linear(x, copy<float>(gain), matrix, copy<float>(bias), residual, scale, to_activation(activation));
}

int convolve(BoundModel& model, int x, const Places& places, const AnyFloats& weights, const FloatArray& bias,
             int squash) {
  return model.convolve(x, copy<int32_t>(places), copy<float>(weights), copy<float>(bias), Squash(squash));
}

int scan(BoundModel& model, int qkv, int rates, const Places& places, bool is_delta,
         const std::tuple<int, int, int, int>& sizes, const FloatArray& decay, const FloatArray& step_bias,
         const FloatArray& skip, const std::tuple<float, float>& step_limits) {
  const auto [key_heads, key_dim, heads, value_dim] = sizes;
  const auto [min_step, max_step] = step_limits;
  return model.scan(qkv, rates, copy<int32_t>(places),
                    {is_delta, key_heads, key_dim, heads, value_dim, min_step, max_step}, copy<float>(decay),
                    copy<float>(step_bias), copy<float>(skip));
}

int experts(BoundModel& model, const InputTuple& x, const InputTuple& routed_by, const ProjectionTuple& router,
            const ProjectionTuple& gate_up, const ProjectionTuple& down, const ActivationTuple& activation,
            const RoutingTuple& routing, const FloatArray& choice_bias, const FloatArray& gains, int residual) {
  const auto [top_k, renormalize, sigmoid_scores, groups, kept_groups] = routing;
  const Mixture mixture{to_projection(router),
                        to_projection(gate_up),
                        to_projection(down),
                        to_activation(activation),
                        {top_k, renormalize, sigmoid_scores, groups, kept_groups},
                        copy<float>(choice_bias),
                        copy<float>(gains)};
  return model.experts(to_input(x), to_input(routed_by), mixture, residual);
}

void head(BoundModel& model, int x, const FloatArray& gain, int matrix, float scale, std::optional<float> cap) {
  model.head(x, copy<float>(gain), matrix, scale, cap);
}

void set_gate(BoundModel& model, int layer, int x, const FloatArray& gain, int matrix, const FloatArray& bias) {
  model.set_gate(layer, x, copy<float>(gain), matrix, copy<float>(bias));
}

}  // namespace

void bind_operations(nb::class_<BoundModel>& model_class) {
  model_class.def("weight_bytes", [](BoundModel& model) { return model.weight_bytes(); })
      .def("add_matrix", add_matrix)
      .def("add_table", add_table)
      .def("add_codes", add_codes)
      .def("packed_bytes", packed_bytes)
      .def("pack_codes", pack_rows, "scheme"_a, "inputs"_a, "gated"_a, "codes"_a, "target"_a.noconvert())
      .def("place_codes", place_codes)
      .def("join_matrices",
           [](BoundModel& model, const Numbers& parts, bool gated) { return model.join_matrices(parts, gated); })
      .def(
          "embed", [](BoundModel& model, int matrix, float scale) { return model.embed(matrix, scale); }, "matrix"_a,
          "scale"_a = 1.0f)
      .def("norm", norm)
      .def("linear", linear, "x"_a, "gain"_a, "matrix"_a, "bias"_a, "residual"_a, "scale"_a = 1.0f,
           "activation"_a = ActivationTuple())
      .def("linear_by_head",
           [](BoundModel& model, int x, const Numbers& matrices) { return model.linear_by_head(x, matrices); })
      .def("columns", [](BoundModel& model, int x, int start, int stop) { return model.columns(x, start, stop); })
      .def("join", [](BoundModel& model, const Numbers& parts) { return model.join(parts); })
      .def("add", [](BoundModel& model, int x, int y, float scale) { return model.add(x, y, scale); })
      .def("gate", [](BoundModel& model, int x, int by, int squash) { return model.gate(x, by, Squash(squash)); })
      .def("convolve", convolve, "x"_a, "places"_a, "weights"_a, "bias"_a, "squash"_a)
      .def("scan", scan, "qkv"_a, "rates"_a, "places"_a, "is_delta"_a, "sizes"_a, "decay"_a, "step_bias"_a, "skip"_a,
           "step_limits"_a)
      .def("experts", experts, "x"_a, "routed_by"_a, "router"_a, "gate_up"_a, "down"_a, "activation"_a, "routing"_a,
           "choice_bias"_a, "gains"_a, "residual"_a)
      .def("select", [](BoundModel& model, int x) { return model.select(x); })
      .def("head", head, "x"_a, "gain"_a, "matrix"_a, "scale"_a = 1.0f, "cap"_a = nb::none())
      .def("set_gate", set_gate);
}

}  // namespace kvtide
