#include "values.h"

#include <algorithm>
#include <utility>

namespace kvtide {

ValueShape Values::shape(int value) const {
  require(size_t(value) < values_.size(), "there is no such value");
  return values_[value].shape;
}

ValueShape Values::use(int value, Reads reads) {
  require(!has_ended_, "the recording has ended");
  const ValueShape used = shape(value);
  Value& owner = values_[values_[value].owner];
  owner.last_use = size();
  if (reads == kAllRows) owner.only_drawn = false;
  if (reads == kOwnRow) row_inputs_.push_back(owner.owner);
  return used;
}

int Values::define(ValueShape shape, Compute compute) {
  require(!has_ended_, "the recording has ended");
  values_.push_back({shape, std::move(compute), size(), 0, size(), std::exchange(row_inputs_, {})});
  return size() - 1;
}

int Values::view(int value, int start, int width) {
  const int number = define({width, use(value, kDrawnRows).per_draw}, nullptr);
  values_[number].owner = values_[value].owner;
  values_[number].column = values_[value].column + start;
  return number;
}

void Values::finish() {
  for (auto value = values_.rbegin(); value != values_.rend(); ++value) {
    for (const int input : value->row_inputs) values_[input].only_drawn &= value->only_drawn;
  }
  assign_memory();
  has_ended_ = true;
}

// A value takes the first gap that those no longer needed have left, so a step works in little memory, which stays in
// the cache.
void Values::assign_memory() {
  std::vector<const Value*> live;  // by offset
  for (int number = 0; number < size(); ++number) {
    if (is_view(number)) continue;
    std::erase_if(live, [&](const Value* other) { return other->last_use < number; });
    Value& value = values_[number];
    const size_t floats = padded(value.shape.width);
    auto next = live.begin();
    for (; next != live.end() && (*next)->offset < value.offset + floats; ++next) {
      value.offset = (*next)->offset + padded((*next)->shape.width);
    }
    live.insert(next, &value);
    row_floats_ = std::max(row_floats_, value.offset + floats);
  }
}

void Values::start_step(size_t tokens, size_t draws) {
  tokens_ = tokens, draws_ = draws, rows_ = std::max(tokens, draws);
  memory_ = buffer_.reserve<float>(rows_ * row_floats_);
}

void Values::compute(int value) {
  if (is_view(value)) return;
  const auto [width, per_draw] = values_[value].shape;
  const size_t rows = per_draw ? draws_ : tokens_, stride = padded(width);
  float* result = data(value);
  values_[value].compute(result, int(rows));
  if (size_t(width) == stride) return;
  for (size_t row = 0; row < rows; ++row) std::fill(result + row * stride + width, result + (row + 1) * stride, 0.0f);
}

}  // namespace kvtide
