// The module kvtide.backends.cpu._native; _native.pyi describes it.
#include "bindings.h"

#include "isa.h"

namespace kvtide {
namespace {

template <class Value, class... Sizes>
auto to_numpy(std::vector<Value>& values, Sizes... shape) {
  values.reserve(1);  // NumPy wants an address even for an empty array
  return nb::ndarray<nb::numpy, Value>(values.data(), {shape...}).cast(nb::rv_policy::copy);
}

Pool to_pool(const PoolArray& pool) {
  require(pool.shape(0) <= INT32_MAX, "the pool is too large");
  return {reinterpret_cast<uint8_t*>(pool.data()), int(pool.shape(0)), pool.shape(1) * sizeof(uint16_t)};
}

Format to_format(int code) {
  require(code >= 0 && code <= int(Format::kInt4), "there is no such format");
  return Format(code);
}

int add_matrix(BoundModel& model, const Array<const uint8_t, 2>& rows, int source, bool gated, int format,
               const FloatArray& smoothing) {
  const size_t element = to_format(source) == Format::kFloat32 ? 4 : 2;
  require(rows.shape(1) % element == 0 && reinterpret_cast<uintptr_t>(rows.data()) % element == 0,
          "a matrix's rows must hold whole, aligned numbers");
  const std::vector<float> factors = copy<float>(smoothing);
  return without_gil([&] {
    return model.add_matrix({Format(source), rows.data()}, rows.shape(0), rows.shape(1) / element, gated,
                            to_format(format), factors);
  });
}

int linear(BoundModel& model, int x, const FloatArray& gain, int matrix, const FloatArray& bias, int residual,
           float scale) {
  return model.linear(x, copy<float>(gain), matrix, copy<float>(bias), residual, scale);
}

int experts(BoundModel& model, int x, const FloatArray& gain, int router, const std::vector<int>& gate_ups,
            const std::vector<int>& downs, int top_k, bool renormalize, int residual, float scale) {
  return model.experts(x, copy<float>(gain), router, gate_ups, downs, top_k, renormalize, residual, scale);
}

void head(BoundModel& model, int x, const FloatArray& gain, int matrix, float scale) {
  model.head(x, copy<float>(gain), matrix, scale);
}

// The records of step.py.
using ListsTuple = std::tuple<int, Array<const int32_t, 3>, Array<const int32_t, 2>, int, std::optional<nb::handle>>;
using RowsTuple = std::tuple<IntArray, IntArray, IntArray>;
using StatesTuple = std::tuple<Array<const int32_t, 2>, IntArray, IntArray>;
using MasksTuple = std::tuple<IntArray, Array<const int32_t, 2>>;

// `outputs` keeps the array that the result points into.
PageLists to_page_lists(const ListsTuple& given, std::vector<Array<float, 3>>& outputs) {
  const auto& [sequence, pages, row_counts, num_observers, attention] = given;
  PageLists lists{sequence, copy<int32_t>(pages), copy<int32_t>(row_counts), num_observers, {}};
  if (num_observers && attention) {
    // Never converted: the sums would go to a copy.
    require(nb::try_cast(*attention, outputs.emplace_back(), false),
            "the observed attention must be a contiguous, writable float32 array of three axes");
    lists.attention = {outputs.back().data(), outputs.back().size()};
  }
  return lists;
}

nb::tuple run(BoundModel& model, const IntArray& tokens, const IntArray& positions, const IntArray& slots,
              const IntArray& token_counts, const IntArray& row_counts, const IntArray& block_tables,
              const ByteArray& draws, const ByteArray& edits, const Array<float>& logits,
              const std::vector<ListsTuple>& page_lists, const std::optional<MasksTuple>& masks,
              const std::optional<Array<float, 3>>& gate_logits, const std::vector<RowsTuple>& further_rows,
              const std::optional<StatesTuple>& states) {
  Step step{copy<int32_t>(tokens), copy<int32_t>(positions), copy<int32_t>(token_counts), {},
            copy<Draw>(draws),     copy<Edit>(edits)};
  const auto add_rows = [&](const auto&... arrays) { step.rows.push_back({copy<int32_t>(arrays)...}); };
  add_rows(slots, row_counts, block_tables);
  for (const RowsTuple& rows : further_rows) std::apply(add_rows, rows);
  if (states) {
    const auto& [blocks, sources, targets] = *states;
    step.states = {blocks.shape(1), copy<int32_t>(blocks), copy<int32_t>(sources), copy<int32_t>(targets)};
  }
  std::vector<Array<float, 3>> outputs;
  for (const ListsTuple& lists : page_lists) step.page_lists.push_back(to_page_lists(lists, outputs));
  if (masks) {
    const auto& [masked_draws, allowed] = *masks;
    step.masked_draws = copy<int32_t>(masked_draws);
    step.allowed = {allowed.data(), allowed.size()};
  }
  const auto gates = gate_logits ? std::span(gate_logits->data(), gate_logits->size()) : std::span<float>();
  StepResult result = without_gil([&] { return model.run(step, {logits.data(), logits.size()}, gates); });
  const size_t count = step.draws.size();
  return nb::make_tuple(to_numpy(result.tokens, count), to_numpy(result.logprobs, count),
                        to_numpy(result.top_tokens, count, result.width),
                        to_numpy(result.top_logprobs, count, result.width), result.out_of_range);
}

}  // namespace
}  // namespace kvtide

NB_MODULE(_native, module) {
  using namespace kvtide;
  nb::set_leak_warnings(false);  // a daemon thread may hold a model at exit
  module.def("supported_isas", supported_isas);
  nb::class_<BoundModel> model_class(module, "Model");
  bind_attention(model_class);
  model_class
      .def(
          "__init__",
          [](BoundModel* model, const std::string& isa, int threads, const PoolArray& pool, float epsilon) {
            new (model) BoundModel(kernels_for(isa), threads, to_pool(pool), epsilon, pool);
          },
          "isa"_a, "threads"_a, "pool"_a.noconvert(), "epsilon"_a)
      .def("weight_bytes", [](BoundModel& model) { return model.weight_bytes(); })
      .def("add_matrix", add_matrix)
      .def(
          "embed", [](BoundModel& model, int matrix, float scale) { return model.embed(matrix, scale); }, "matrix"_a,
          "scale"_a = 1.0f)
      .def("linear", linear, "x"_a, "gain"_a, "matrix"_a, "bias"_a, "residual"_a, "scale"_a = 1.0f)
      .def("experts", experts, "x"_a, "gain"_a, "router"_a, "gate_ups"_a, "downs"_a, "top_k"_a, "renormalize"_a,
           "residual"_a, "scale"_a = 1.0f)
      .def("select", [](BoundModel& model, int x) { return model.select(x); })
      .def("head", head, "x"_a, "gain"_a, "matrix"_a, "scale"_a = 1.0f)
      .def("set_gate",
           [](BoundModel& model, int layer, int x, const FloatArray& gain, int matrix, const FloatArray& bias) {
             model.set_gate(layer, x, copy<float>(gain), matrix, copy<float>(bias));
           })
      .def("run", run, "tokens"_a, "positions"_a, "slots"_a, "token_counts"_a, "row_counts"_a, "block_tables"_a,
           "draws"_a, "edits"_a, "logits"_a, "page_lists"_a = nb::tuple(), "masks"_a = nb::none(),
           "gate_logits"_a.noconvert() = nb::none(), "further_rows"_a = nb::tuple(), "states"_a = nb::none());
}
