// Turns a row into the small integers that codes are multiplied with: input = step * factor * integer.
//
// A row has one float step, and each run of 8, 16 or 32 inputs has a factor of up to 15 bits. The instruction that
// widens a run's 16-bit sums multiplies them by that factor, so a fine scale costs nothing.
#pragma once

#include "kernels/codes/layout.h"

namespace kvtide::KVTIDE_ISA {

// Reads a row in the order of the matrix's codes.
struct OrderedRow : InputRow {
  const int32_t* order;
  int inputs;

  OrderedRow(const Product& product, int row)
      : InputRow(product, row), order(product.matrix.order), inputs(product.matrix.inputs) {}

  // Whole groups.
  void copy(int first, int count, float* target) const {
    if (!order) {
      for (int at = 0; at < count; at += kLanes) store(target + at, read(first + at));
      return;
    }
    for (int at = first; at < first + count; ++at) {
      *target++ = at >= inputs ? 0 : gain ? x[order[at]] * factor * gain[order[at]] : x[order[at]];
    }
  }

  float peak() const {
    Peak peak;
    for (int at = 0; at < inputs; at += kLanes) peak.add(read(at));
    return peak.value();
  }
};

// Runs of `Run` inputs. If `Centred`, a run's sum starts with what cancels a centre that all codes share. With
// `Offsets`, a run has the total that a group's offset is multiplied by.
//
// Runs of 8 are for codes of a whole byte. As in quantize.h, each pair of their integers adds up to at most 127. And
// the sizes of a half's four add up to at most 255, so its sum with weights from -128 to 127 fits 16 bits.
template <int Run, bool Centred, bool Offsets>
struct CodeInputs {
  static constexpr int kRuns = kGroup / Run;

  struct Staged {
    int8_t values[kGroup];
    int32_t words[kRuns * (1 + Centred + Offsets)];
    float step;  // the row's, in its first group

    KVTIDE_INLINE Dot::Scale factor(int run) const { return Dot::Scale(splat(words[run])); }
    KVTIDE_INLINE Dot::Sum start(int run) const {
      return Centred ? Dot::start(words[Centred * kRuns + run]) : Dot::Sum{};
    }
    KVTIDE_INLINE Floats total(int run) const { return Floats(splat(words[(Centred + Offsets) * kRuns + run])); }
  };

  // `unit` multiplies the row's results.
  static void stage(const Product& product, int row, int centre, float unit) {
    const OrderedRow input(product, row);
    const float step = input.peak() * ((Run == 8 ? 2.01f : 1.001f) / kMaxInteger / kMaxFactor);
    Staged* staged = staged_row<Staged>(product, row);
    staged->step = step * unit;
    for (int first = 0; first < product.matrix.groups; first += kStretchGroups) {
      const int groups = min(kStretchGroups, product.matrix.groups - first);
      Floats x[kStretch / kLanes];
      input.copy(first * kGroup, groups * kGroup, reinterpret_cast<float*>(x));
      quantize(x, groups, step, centre, staged + size_t(first) * product.block_rows, product.block_rows);
    }
  }

 private:
  // A bundle is a run, or a vector if that is longer.
  static constexpr int kVectors = max(Run / kLanes, 1), kBundles = kGroup / kLanes / kVectors;
  static constexpr int kRunLanes = min(Run, kLanes);
  // Rounding moves each integer by up to a half.
  static constexpr float kMaxInteger = Run == 8 ? 126.9f : 127.4f, kMaxHalfSizes = 253.9f;
  static constexpr float kMaxFactor = 32767 / (Run == 8 ? kRuns : 1) - 1;  // a group's runs are added in 32 bits

  // Combines the lanes of a run, from those that are `Distance` apart on.
  template <int Distance, class Vector, class Combine>
  static KVTIDE_INLINE Vector across_run(Vector x, const Combine& combine) {
    if constexpr (Distance < kRunLanes) return across_run<2 * Distance>(combine(x, exchange<Distance>(x)), combine);
    return x;
  }

  // Lanes 0 and 2 of a run get the sums of its halves.
  template <class Vector>
  static KVTIDE_INLINE Vector half_sums(Vector x) {
    return across_run<4>(x + exchange<1>(x), [](Vector a, Vector b) { return a + b; });
  }

  // What must come to at most kMaxInteger.
  static KVTIDE_INLINE Floats reach(const Floats* x) {
    Floats peak = abs(x[0]), sizes = peak;
    KVTIDE_UNROLL
    for (int part = 1; part < kVectors; ++part) peak = max(peak, abs(x[part])), sizes += abs(x[part]);
    if constexpr (Run == 8) {
      for (int part = 0; part < kVectors; ++part) peak = max(peak, abs(x[part] + exchange<1>(x[part])));
      peak = max(peak, half_sums(sizes) * (kMaxInteger / kMaxHalfSizes));
    }
    return across_run<1>(peak, [](Floats a, Floats b) { return max(a, b); });
  }

  // A run's work is one long chain of dependent instructions, so it is cut into passes, which the processor overlaps.
  static KVTIDE_INLINE void quantize(const Floats* x, int groups, float step, int centre, Staged* staged, int stride) {
    Floats factors[kStretchGroups * kBundles], inverses[kStretchGroups * kBundles];
    const float per_step = 1 / step;
    for (int at = 0; at < groups * kBundles; ++at) factors[at] = reach(x + at * kVectors);
    for (int at = 0; at < groups * kBundles; ++at) {
      const Floats least = min(factors[at] * (per_step / kMaxInteger), splat(kMaxFactor));
      factors[at] = __builtin_convertvector(__builtin_convertvector(least, Ints) + 1, Floats);
      inverses[at] = per_step / factors[at];
    }
    for (int group = 0, at = 0; group < groups; ++group, staged += stride) {
      KVTIDE_UNROLL
      for (int bundle = 0; bundle < kBundles; ++bundle, ++at) {
        Words sums{};
        KVTIDE_UNROLL
        for (int part = 0; part < kVectors; ++part) {
          // Only the low bits are used, and there the rounder has left the integer.
          const Ints integers = Ints(fma(x[at * kVectors + part], inverses[at], splat(kRounder)));
          store_bytes(reinterpret_cast<uint8_t*>(staged->values) + (bundle * kVectors + part) * kLanes, integers);
          sums += Words(integers);
        }
        sums = half_sums(sums);
        const Ints scale = Ints(Dot::scale(__builtin_convertvector(factors[at], Ints)));
        KVTIDE_UNROLL
        for (int lane = 0; lane < kLanes; lane += kRunLanes) {
          const int run = bundle * (kLanes / kRunLanes) + lane / kRunLanes;
          const int first = int16_t(sums[lane]), second = int16_t(sums[lane + 2]);
          staged->words[run] = scale[lane];
          if constexpr (Centred) staged->words[kRuns + run] = Dot::correction(first, second, centre);
          if constexpr (Offsets) {
            store(&staged->words[(1 + Centred) * kRuns + run], float(-first - second) * factors[at][lane]);
          }
        }
      }
    }
  }
};

}  // namespace kvtide::KVTIDE_ISA
