// Cuts a row of any width into segments, and spreads each outlier over its segment.
#pragma once

#include "kernels/quantize.h"

namespace kvtide::KVTIDE_ISA {

constexpr int kSegmentGroups = 32;  // a panel's weights for that many stay in the nearest cache

// As few as there can be, and about equally long.
struct Segments {
  int groups, count, length;

  explicit Segments(const Matrix& matrix)
      : groups(matrix.groups), count((groups - 1) / kSegmentGroups + 1), length((groups - 1) / count + 1) {}

  // Calls body(first group, number of groups).
  template <class Body>
  KVTIDE_INLINE void each(const Body& body) const {
    for (int first = 0; first < groups; first += length) body(first, min(length, groups - first));
  }
};

// An orthogonal transform of any number of groups, but for a common gain. Each group gets its Hadamard transform. Then
// each round pairs the groups of the first half with those of the second, and interleaves their sums and differences.
// For a power of two, that is the Hadamard transform of the whole.
class Rotation {
 public:
  explicit Rotation(int groups) : groups_(groups), rounds_(31 - __builtin_clz(groups)) {}

  float gain_squared() const { return float(kGroup << rounds_); }

  // Of read(0), read(kLanes), ... The result lasts as long as this does.
  template <bool Transposed = false, class Read>
  KVTIDE_INLINE const Group* apply(const Read& read) {
    for (int group = 0; group < groups_; ++group) rotate_group(read, group * kGroup, buffers_[0][group]);
    return mix<Transposed>();
  }

 private:
  // An odd group out moves from the end to the front, so that it is paired in the next round.
  template <bool Transposed>
  const Group* mix() {
    const int half = groups_ / 2, odd = groups_ % 2;
    for (int round = 0; round < rounds_; ++round) {
      const Group* from = buffers_[round % 2];
      Group* to = buffers_[1 - round % 2];
      for (int part = 0; odd && part < kGroupVectors; ++part) {
        to[Transposed ? 2 * half : 0][part] = from[Transposed ? 0 : 2 * half][part] * 1.41421356f;
      }
      for (int pair = 0; pair < half; ++pair) {
        const int apart[2] = {pair, pair + half}, adjacent[2] = {odd + 2 * pair, odd + 2 * pair + 1};
        const int *sources = Transposed ? adjacent : apart, *targets = Transposed ? apart : adjacent;
        KVTIDE_UNROLL
        for (int part = 0; part < kGroupVectors; ++part) {
          const Floats first = from[sources[0]][part], second = from[sources[1]][part];
          to[targets[0]][part] = first + second;
          to[targets[1]][part] = first - second;
        }
      }
    }
    return buffers_[rounds_ % 2];
  }

  int groups_, rounds_;
  Group buffers_[2][kSegmentGroups];
};

}  // namespace kvtide::KVTIDE_ISA
