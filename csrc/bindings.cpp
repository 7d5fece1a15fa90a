// The module kvtide.backends.cpu._native; _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "isa.h"
#include "model.h"
#include "require.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvtide {
namespace {

template <class Value, size_t Axes = 1>
using Array = nb::ndarray<Value, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;
using FloatArray = Array<const float>;
using IntArray = Array<const int32_t>;
using ByteArray = Array<const uint8_t>;
using Pool = Array<uint16_t, 5>;

template <class Record, class Given>
std::vector<Record> copy(const Given& array) {
  require(array.nbytes() % sizeof(Record) == 0, "an array does not hold whole records");
  std::vector<Record> records(array.nbytes() / sizeof(Record));
  if (!records.empty()) std::memcpy(records.data(), array.data(), array.nbytes());
  return records;
}

template <class Value, class... Sizes>
auto to_numpy(std::vector<Value>& values, Sizes... shape) {
  values.reserve(1);  // NumPy wants an address even for an empty array
  return nb::ndarray<nb::numpy, Value>(values.data(), {shape...}).cast(nb::rv_policy::copy);
}

template <class Work>
auto without_gil(const Work& work) {
  struct Release {
    PyThreadState* state = PyEval_SaveThread();
    ~Release() {
      try {
        PyEval_RestoreThread(state);
      } catch (...) {
        // An exiting Python ends a daemon thread by unwinding it, which from here would abort the process.
        while (true) pause();
      }
    }
  } release;
  return work();
}

// The bits of a key's numbers and of a value's, the profile and the turns.
using Coding = std::tuple<int, int, Array<const float, 4>, Array<const float, 2>>;

Shape shape_of(const Pool& pool, int heads, float epsilon, const std::optional<Coding>& coding) {
  require(reinterpret_cast<uintptr_t>(pool.data()) % sizeof(uint16_t) == 0, "the pool is misaligned");
  for (size_t axis = 0; axis < pool.ndim(); ++axis) require(pool.shape(axis) <= INT32_MAX, "the pool is too large");
  Shape shape{int(pool.shape(1)), heads,  int(pool.shape(2)), int(pool.shape(4) / kPageRows),
              int(pool.shape(0)), epsilon};
  if (coding) {
    const auto& [key_bits, value_bits, profile, turns] = *coding;
    shape.key_bits = key_bits, shape.value_bits = value_bits, shape.head_dim = int(turns.shape(1));
  }
  shape.check();
  require(pool.shape(3) == 2 && 2 * pool.shape(4) == shape.page_stride(), "the pool's pages must hold keys and values");
  return shape;
}

struct BoundModel : Model {
  BoundModel(const std::string& isa, int threads, Pool pool, int heads, float epsilon, const FloatArray& frequencies,
             float rope_factor, bool share_pages, int trained_length, const std::optional<Coding>& coding,
             const std::vector<bool>& uses_rope)
      : Model(kernels_for(isa), threads, shape_of(pool, heads, epsilon, coding), pool.data(),
              {copy<float>(frequencies), rope_factor, share_pages, trained_length,
               coding ? copy<float>(std::get<2>(*coding)) : std::vector<float>(),
               coding ? copy<float>(std::get<3>(*coding)) : std::vector<float>(), uses_rope}),
        kept_alive(std::move(pool)) {}

  Pool kept_alive;
};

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

int attend(BoundModel& model, int qkv, int layer, int window, const FloatArray& query_gain, const FloatArray& key_gain,
           std::optional<float> scale, std::optional<std::tuple<float, int>> position_scaling) {
  QueryScaling scaling{scale};
  if (position_scaling) std::tie(scaling.beta, scaling.period) = *position_scaling;
  return model.attend(qkv, layer, window, copy<float>(query_gain), copy<float>(key_gain), scaling);
}

void head(BoundModel& model, int x, const FloatArray& gain, int matrix, float scale) {
  model.head(x, copy<float>(gain), matrix, scale);
}

// PageLists of step.py.
using ListsTuple = std::tuple<int, Array<const int32_t, 3>, Array<const int32_t, 2>, int, std::optional<nb::handle>>;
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
              const std::optional<Array<float, 3>>& gate_logits) {
  Step step{copy<int32_t>(tokens),     copy<int32_t>(positions),    copy<int32_t>(slots), copy<int32_t>(token_counts),
            copy<int32_t>(row_counts), copy<int32_t>(block_tables), copy<Draw>(draws),    copy<Edit>(edits)};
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
  nb::class_<BoundModel>(module, "Model")
      .def(nb::init<const std::string&, int, Pool, int, float, const FloatArray&, float, bool, int,
                    const std::optional<Coding>&, const std::vector<bool>&>(),
           "isa"_a, "threads"_a, "pool"_a.noconvert(), "heads"_a, "epsilon"_a, "frequencies"_a, "rope_factor"_a,
           "share_pages"_a, "trained_length"_a = INT32_MAX, "coding"_a = nb::none(), "uses_rope"_a = nb::tuple())
      .def("weight_bytes", [](BoundModel& model) { return model.weight_bytes(); })
      .def("set_overflow", [](BoundModel& model, int first, int end) { model.set_overflow(first, end); })
      .def("add_matrix", add_matrix)
      .def(
          "embed", [](BoundModel& model, int matrix, float scale) { return model.embed(matrix, scale); }, "matrix"_a,
          "scale"_a = 1.0f)
      .def("linear", linear, "x"_a, "gain"_a, "matrix"_a, "bias"_a, "residual"_a, "scale"_a = 1.0f)
      .def("experts", experts, "x"_a, "gain"_a, "router"_a, "gate_ups"_a, "downs"_a, "top_k"_a, "renormalize"_a,
           "residual"_a, "scale"_a = 1.0f)
      .def("attend", attend, "qkv"_a, "layer"_a, "window"_a, "query_gain"_a, "key_gain"_a, "scale"_a = nb::none(),
           "position_scaling"_a = nb::none())
      .def("select", [](BoundModel& model, int x) { return model.select(x); })
      .def("head", head, "x"_a, "gain"_a, "matrix"_a, "scale"_a = 1.0f)
      .def("set_gate",
           [](BoundModel& model, int layer, int x, const FloatArray& gain, int matrix, const FloatArray& bias) {
             model.set_gate(layer, x, copy<float>(gain), matrix, copy<float>(bias));
           })
      .def("move_rows",
           [](BoundModel& model, const Array<const int64_t>& sources, const Array<const int64_t>& targets) {
             const auto from = copy<int64_t>(sources), to = copy<int64_t>(targets);
             without_gil([&] { model.move_rows(from, to); });
           })
      .def(
          "quantize_block",
          [](BoundModel& model, const Array<const uint16_t>& halves, int first_position, const Array<uint16_t>& block) {
            without_gil([&] {
              model.quantize_block({halves.data(), halves.size()}, first_position, {block.data(), block.size()});
            });
          },
          "halves"_a, "first_position"_a, "block"_a.noconvert())
      .def("run", run, "tokens"_a, "positions"_a, "slots"_a, "token_counts"_a, "row_counts"_a, "block_tables"_a,
           "draws"_a, "edits"_a, "logits"_a, "page_lists"_a = nb::tuple(), "masks"_a = nb::none(),
           "gate_logits"_a.noconvert() = nb::none());
}
