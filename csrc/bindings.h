// What the files that bind the module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "model.h"
#include "require.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvtide {

template <class Value, size_t Axes = 1>
using Array = nb::ndarray<Value, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;
using FloatArray = Array<const float>;
using IntArray = Array<const int32_t>;
using ByteArray = Array<const uint8_t>;
using MatrixArray = Array<const uint8_t, 2>;
using PoolArray = Array<uint16_t, 2>;

template <class Record, class Given>
std::vector<Record> copy(const Given& array) {
  require(array.nbytes() % sizeof(Record) == 0, "an array does not hold whole records");
  std::vector<Record> records(array.nbytes() / sizeof(Record));
  if (!records.empty()) std::memcpy(records.data(), array.data(), array.nbytes());
  return records;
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

struct BoundModel : Model {
  BoundModel(const Kernels& kernels, int threads, const Pool& pool, float epsilon, PoolArray array)
      : Model(kernels, threads, pool, epsilon), kept_alive(std::move(array)) {}

  PoolArray kept_alive;
  std::vector<MatrixArray> tables;
  std::vector<ByteArray> packed_codes;
};

void bind_operations(nb::class_<BoundModel>& model_class);
void bind_attention(nb::class_<BoundModel>& model_class);

}  // namespace kvtide
