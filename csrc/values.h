// The activations of a recording: what computes each, and where it lies during a step.
#pragma once

#include <functional>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "require.h"

namespace kvtide {

inline size_t padded(int width) { return round_up(width, kGroup); }

struct ValueShape {
  int width;
  bool per_draw;  // otherwise it has a row for each token

  bool operator==(const ValueShape&) const = default;
};

class Values {
 public:
  // Writes rows that lie padded(width) apart. It may leave anything in their padding.
  using Compute = std::function<void(float* result, int rows)>;

  // Which rows of its input an operation reads.
  enum Reads { kOwnRow, kAllRows, kDrawnRows };

  int size() const { return int(values_.size()); }
  ValueShape shape(int value) const;
  bool is_view(int value) const { return values_[value].owner != value; }
  // Whether the rows that no draw selects may hold anything.
  bool is_only_drawn(int value) const { return values_[value].only_drawn; }

  // Keeps a value until the next that is defined has been computed.
  ValueShape use(int value, Reads reads = kOwnRow);
  int define(ValueShape shape, Compute compute);
  // Columns that are not copied. They must start a group, and end one or the row.
  int view(int value, int start, int width);
  // Ends the recording.
  void finish();

  void start_step(size_t tokens, size_t draws);
  void compute(int value);
  float* data(int value) const {
    return memory_ + values_[values_[value].owner].offset * rows_ + values_[value].column;
  }
  Rows rows(int value) const { return {data(value), padded(values_[values_[value].owner].shape.width)}; }

 private:
  struct Value {
    ValueShape shape;
    Compute compute;
    int owner, column;            // whose memory it is in, and where in that value's rows
    int last_use;                 // the number of the last value that is computed from it or its views
    std::vector<int> row_inputs;  // of which each row reads its own
    size_t offset = 0;            // in the memory, in floats a row
    bool only_drawn = true;
  };

  void assign_memory();

  std::vector<Value> values_;
  std::vector<int> row_inputs_;  // of the next value
  bool has_ended_ = false;
  size_t row_floats_ = 0;  // of the whole memory

  size_t tokens_ = 0, draws_ = 0, rows_ = 0;
  float* memory_ = nullptr;
  Buffer buffer_;
};

}  // namespace kvtide
