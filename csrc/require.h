#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <stdexcept>

namespace kvtide {

// Python sees a ValueError.
inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

inline bool all_below(std::span<const int32_t> values, int64_t limit, int lowest = 0) {
  return std::ranges::all_of(values, [&](int32_t value) { return value >= lowest && value < limit; });
}

template <class Number>
constexpr Number ceil_div(Number count, Number unit) {
  return (count + unit - 1) / unit;
}

template <class Number>
constexpr Number round_up(Number count, Number unit) {
  return ceil_div(count, unit) * unit;
}

}  // namespace kvtide
