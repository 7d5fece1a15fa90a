#pragma once

#include <stdexcept>

namespace kvtide {

// Python sees a ValueError.
inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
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
