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

// The records of step.py.
using ListsTuple = std::tuple<int, Array<const int32_t, 3>, Array<const int32_t, 2>, int, std::optional<nb::handle>>;
using RowsTuple = std::tuple<IntArray, IntArray, IntArray>;
using StatesTuple = std::tuple<Array<const int32_t, 2>, IntArray, IntArray>;
using BudgetsTuple = std::tuple<IntArray, IntArray>;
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
              const std::optional<StatesTuple>& states, const std::optional<BudgetsTuple>& read_budgets,
              const std::vector<int32_t>& spare_blocks) {
  Step step{copy<int32_t>(tokens), copy<int32_t>(positions), copy<int32_t>(token_counts), {},
            copy<Draw>(draws),     copy<Edit>(edits)};
  const auto add_rows = [&](const auto&... arrays) { step.rows.push_back({copy<int32_t>(arrays)...}); };
  add_rows(slots, row_counts, block_tables);
  for (const RowsTuple& rows : further_rows) std::apply(add_rows, rows);
  if (states) {
    const auto& [blocks, sources, targets] = *states;
    step.states = {blocks.shape(1), copy<int32_t>(blocks), copy<int32_t>(sources), copy<int32_t>(targets)};
  }
  if (read_budgets) {
    const auto& [pages, sequences] = *read_budgets;
    step.read_budgets = {copy<int32_t>(pages), copy<int32_t>(sequences)};
  }
  step.spare_blocks = spare_blocks;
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
  const auto [hits, misses, bytes] = result.overflow_reads;
  return nb::make_tuple(to_numpy(result.tokens, count), to_numpy(result.logprobs, count),
                        to_numpy(result.top_tokens, count, result.width),
                        to_numpy(result.top_logprobs, count, result.width), result.out_of_range,
                        std::tuple(hits, misses, bytes));
}

}  // namespace
}  // namespace kvtide

NB_MODULE(_native, module) {
  using namespace kvtide;
  nb::set_leak_warnings(false);  // a daemon thread may hold a model at exit
  module.def("supported_isas", supported_isas);
  nb::class_<BoundModel> model_class(module, "Model");
  bind_operations(model_class);
  bind_attention(model_class);
  model_class
      .def(
          "__init__",
          [](BoundModel* model, const std::string& isa, int threads, const PoolArray& pool, float epsilon) {
            new (model) BoundModel(kernels_for(isa), threads, to_pool(pool), epsilon, pool);
          },
          "isa"_a, "threads"_a, "pool"_a.noconvert(), "epsilon"_a)
      .def("run", run, "tokens"_a, "positions"_a, "slots"_a, "token_counts"_a, "row_counts"_a, "block_tables"_a,
           "draws"_a, "edits"_a, "logits"_a, "page_lists"_a = nb::tuple(), "masks"_a = nb::none(),
           "gate_logits"_a.noconvert() = nb::none(), "further_rows"_a = nb::tuple(), "states"_a = nb::none(),
           "read_budgets"_a = nb::none(), "spare_blocks"_a = nb::tuple());
}
