// Matrices of int8 weights whose products with int8 inputs stay integers over a whole segment of up to 1,024 inputs.
//
// A segment is rotated as a whole, so one scale serves all of a column's weights in it. A panel is a series of
// segments: the codes, laid out as in quantized.h, then a float scale for each column.
#pragma once

#include <type_traits>

#include "kernels/codes/inputs.h"
#include "kernels/segments.h"

namespace kvtide::KVTIDE_ISA {

struct W8a8 {
  // A segment's first group has its step, and where sums have 32 bits also its whole correction.
  using Staged = CodeInputs<kGroup, true, false>::Staged;

  static Tiling tiling(const Matrix& matrix) {
    const size_t panel_bytes = size_t(matrix.groups) * kGroupBytes + Segments(matrix).count * sizeof(Pair);
    return {panel_bytes, sizeof(Staged), kRows, kMaxStreamedRows};
  }

  static void pack_panel(const Matrix& matrix, const Source& source, int panel, float* scratch) {
    for (int column = 0; column < kPanelWidth; ++column) {
      read_column(matrix, source, panel, column, scratch);
      uint8_t* codes = panel_at(matrix, panel);
      Segments(matrix).each([&](int first, int groups) {
        Rotation rotation(groups);
        const Group* x = rotation.apply(
            [&](int at) { return load(scratch + first * kGroup + at) / load(matrix.smoothing + first * kGroup + at); });
        Peak peak;
        for (int group = 0; group < groups; ++group) peak.add(finest_steps_squared<false, kWeightLength>(x[group]));
        const float step = __builtin_sqrtf(peak.value());
        for (int group = 0; group < groups; ++group, codes += kGroupBytes) {
          uint8_t stored[kGroup];
          for (int part = 0; part < kGroupVectors; ++part) {
            store_bytes(stored + part * kLanes, Int8::encode(x[group][part] * (1 / step)) ^ kFlip);
          }
          for (int quad = 0; quad < kQuads; ++quad) std::memcpy(codes + place(quad, column), stored + 4 * quad, 4);
        }
        store(codes + column * sizeof(float), step / rotation.gain_squared());
        codes += sizeof(Pair);
      });
    }
  }

  static void unpack_row(const Matrix& matrix, int output, float* target) {
    const uint8_t* codes = panel_at(matrix, output / kPanelWidth);
    const int column = output % kPanelWidth;
    Segments(matrix).each([&](int first, int groups) {
      const float step = load<float>(codes + groups * kGroupBytes + column * sizeof(float));
      uint8_t stored[kSegmentGroups * kGroup];
      for (int quad = 0; quad < groups * kQuads; ++quad) std::memcpy(stored + 4 * quad, codes + place(quad, column), 4);
      Rotation rotation(groups);
      const Group* x = rotation.apply<true>(
          [&](int at) { return __builtin_convertvector((load_bytes(stored + at) ^ kFlip) - 128, Floats) * step; });
      for (int at = 0; at < groups * kGroup; at += kLanes) {
        const int input = first * kGroup + at;
        store(target + input, x[at / kGroup][at % kGroup / kLanes] * load(matrix.smoothing + input));
      }
      codes += groups * kGroupBytes + sizeof(Pair);
    });
    for (int at = matrix.inputs; at < matrix.groups * kGroup; ++at) target[at] = 0;
  }

  static void stage_row(const Product& product, int row) {
    const InputRow input(product, row);
    const float* smoothing = product.matrix.smoothing;
    Segments(product.matrix).each([&](int first, int groups) {
      Rotation rotation(groups);
      const Group* x = rotation.apply([=](int at) __attribute__((always_inline)) {
        return input.read(first * kGroup + at) * load(smoothing + first * kGroup + at);
      });
      Staged* staged = staged_row<Staged>(product, row) + size_t(first) * product.block_rows;
      (Dot::kIsShort ? round_by_half : round_whole)(x, groups, staged, product.block_rows);
    });
  }

  // Integer sums are exact, and both ways add an output's segments in order. So they give the same bits.
  static void multiply(const Product& product, int first_panel, int end_panel, int first_block, int end_block) {
    if constexpr (kMaxStreamedRows > 0) {
      with_rows<kMaxStreamedRows>(product.rows, [&]<int Rows>() {
        const int apart = (end_panel - first_panel + kStreams - 1) / kStreams;
        for (int panel = first_panel; panel < first_panel + apart; ++panel) {
          multiply_streams<Rows>(product, panel, apart, (end_panel - panel + apart - 1) / apart);
        }
      });
      if (product.rows <= kMaxStreamedRows) return;
    }
    for (int panel = first_panel; panel < end_panel; ++panel) {
      for (int block = first_block; block < end_block; block += kBlocksAtOnce) {
        multiply_blocks(product, panel, block, min(kBlocksAtOnce, end_block - block));
      }
    }
  }

 private:
  static constexpr int kGroupBytes = kQuads * sizeof(Pair);
  // Short sums leave fewer registers, since they have wide totals beside them.
  static constexpr int kRows = Dot::kIsShort ? kTileRows * 2 / 3 : kTileRows;
  static_assert(kMaxStreamedRows <= kRows, "streamed rows are one block");
  static constexpr int kBlocksAtOnce = 128 / kRows;
  static constexpr int kStreamAhead = 256;                    // bytes
  static constexpr uint8_t kFlip = Dot::kIsSigned ? 128 : 0;  // undoes Dot::weights, so that neither costs anything

  // The lengths of quantize.h, shared out anew: all of a segment's halves of weights must fit with one step.
  static constexpr int kWeightLength = 204, kInputLength = INT16_MAX / kWeightLength;

  using Total = std::conditional_t<Dot::kIsShort, Dot::Total, Dot::Sum>;
  using Totals = Total[2];

  static constexpr int place(int quad, int column) { return quad * sizeof(Pair) + 4 * column; }

  // Inputs take their whole range, with one step.
  static void round_whole(const Group* x, int groups, Staged* staged, int stride) {
    Peak peak;
    for (int group = 0; group < groups; ++group) {
      KVTIDE_UNROLL
      for (const Floats part : x[group]) peak.add(part);
    }
    staged->step = peak.value() / 127.4f;
    const Floats inverse = splat(1 / staged->step);
    Words total{};
    for (int group = 0; group < groups; ++group) total += round_group(x[group], inverse, staged[group * stride].values);
    staged->words[1] = Dot::correction(int32_t(sum_across(total)[0] << 12) >> 12, 0, 128);  // without the rounders
  }

  // Each half of a group keeps the bounds of quantize.h, with a step that is a multiple of the segment's. The
  // instruction that widens a half's sum multiplies it by that factor.
  static void round_by_half(const Group* x, int groups, Staged* staged, int stride) {
    constexpr float kMaxFactor = (1 << 15) / kSegmentGroups - 1;  // a segment's halves are added in 32 bits
    float squares[2 * kSegmentGroups + kLanes], inverses[2 * kSegmentGroups];
    int32_t factors[2 * kSegmentGroups];
    for (int group = 0; group < groups; ++group) {
      Floats own = finest_steps_squared<true, kInputLength>(x[group]);
      own = max_across<4>(max(own, exchange<1>(own)));
      squares[2 * group] = own[0], squares[2 * group + 1] = own[2];
    }
    store(squares + 2 * groups, Floats{});
    Peak peak;
    for (int at = 0; at < 2 * groups; at += kLanes) peak.add(load(squares + at));
    const float step = __builtin_sqrtf(peak.value()) * (1.001f / kMaxFactor), per_step = 1 / step;
    for (int at = 0; at < 2 * groups; at += kLanes) {
      Floats least = load(squares + at);
      KVTIDE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) least[lane] = __builtin_sqrtf(least[lane]);
      const Ints factor = __builtin_convertvector(min(least * per_step, splat(kMaxFactor - 1)), Ints) + 1;
      store(factors + at, factor);
      store(inverses + at, per_step / __builtin_convertvector(factor, Floats));
    }
    staged->step = step;
    for (int at = 0; at < 2 * groups; at += 2, staged += stride) {
      const Floats inverse = (lane_numbers() & 2) == 0 ? splat(inverses[at]) : splat(inverses[at + 1]);
      const Words total = sum_halves(round_group(x[at / 2], inverse, staged->values));
      staged->words[0] = factors[at + 1] << 16 | factors[at];
      staged->words[1] = Dot::correction(int16_t(total[0]), int16_t(total[2]), 128);
    }
  }

  // Few rows mostly wait for memory, and a core fetches several streams faster than one.
  template <int Rows>
  __attribute__((noinline)) static void multiply_streams(const Product& product, int first_panel, int panels_apart,
                                                         int streams) {
    const size_t apart = panels_apart * product.matrix.panel_bytes;
    const uint8_t* next = panel_at(product.matrix, first_panel);
    for (int stream = 0; stream < streams; ++stream) {
      for (int at = 0; at < kStreamAhead; at += kLineBytes) prefetch_near(next + stream * apart + at);
    }
    Pair sums[kStreams][Rows] = {};
    Segments(product.matrix).each([&](int first, int groups) {
      const Staged* staged = reinterpret_cast<const Staged*>(product.staged) + size_t(first) * Rows;
      Totals totals[kStreams][Rows];
      for (int stream = 0; stream < streams; ++stream) start<Rows>(staged, totals[stream]);
      for (int group = 0; group < groups; ++group, next += kGroupBytes) {
        for (int stream = 0; stream < streams; ++stream) {
          add_group<Rows, kStreamAhead>(next + stream * apart, staged + group * Rows, totals[stream]);
          asm volatile("" ::: "memory");  // or GCC keeps the inputs for the next stream, and runs out of registers
        }
      }
      for (int stream = 0; stream < streams; ++stream) {
        prefetch_near(next + stream * apart + kStreamAhead);
        add_scaled<Rows>(totals[stream], next + stream * apart, staged, sums[stream]);
      }
      next += sizeof(Pair);
    });
    for (int stream = 0; stream < streams; ++stream) {
      finish(product, first_panel + stream * panels_apart, 0, Rows, sums[stream]);
    }
  }

  struct Prefetches {
    const uint8_t* next;
    int count, step;  // for each group
  };

  // All blocks go through a segment while it is in the nearest cache, and share the fetching of the next. A block's
  // outputs are fetched and written between tiles, so that the arithmetic hides their cache misses.
  static void multiply_blocks(const Product& product, int panel, int first_block, int blocks) {
    const Matrix& matrix = product.matrix;
    const int block_rows = product.block_rows, first_row = first_block * block_rows;
    const int rows = min(blocks * block_rows, product.rows - first_row);
    Pair sums[kBlocksAtOnce * kRows];
    const uint8_t* codes = panel_at(matrix, panel);
    Segments(matrix).each([&](int first, int groups) {
      const int bytes = groups * kGroupBytes + sizeof(Pair), share = (bytes - 1) / (groups * blocks) + 1;
      const int lines = (share - 1) / kLineBytes + 1;
      Prefetches ahead{codes + kNearAhead + bytes - bytes / blocks, lines, (share - 1) / lines + 1};
      const Staged* staged = staged_row<Staged>(product, first_row) + size_t(first) * block_rows;
      const bool is_last = first + groups == matrix.groups;
      for (int row = 0; row < rows; row += block_rows, staged += size_t(block_rows) * matrix.groups) {
        const int own = min(block_rows, rows - row);
        if (is_last) prefetch_outputs(product, panel, first_row + row, own);
        with_rows<kRows>(own, [&]<int Rows>() {
          for (int at = 0; first == 0 && at < Rows; ++at) sums[row + at].first = sums[row + at].second = Floats{};
          tile<Rows>(codes, groups, staged, block_rows, ahead, sums + row);
        });
        if (is_last) finish(product, panel, first_row + row, own, sums + row);
        ahead.next += groups * share;
      }
      codes += bytes;
    });
  }

  template <int Rows>
  __attribute__((noinline)) static void tile(const uint8_t* codes, int groups, const Staged* staged, int stride,
                                             Prefetches ahead, Pair* sums) {
    Totals totals[Rows];
    start<Rows>(staged, totals);
    const uint8_t* end = codes + groups * kGroupBytes;
    for (const Staged* inputs = staged; codes < end; codes += kGroupBytes, inputs += stride) {
      int left = ahead.count;
      do prefetch_far(ahead.next), ahead.next += ahead.step;
      while (--left);
      add_group<Rows>(codes, inputs, totals);
    }
    add_scaled<Rows>(totals, end, staged, sums);
  }

  template <int Rows>
  static KVTIDE_INLINE void start(const Staged* staged, Totals* totals) {
    KVTIDE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      totals[row][0] = totals[row][1] = Dot::kIsShort ? Total{} : Total(staged[row].start(0));
    }
  }

  template <int Rows, int Ahead = 0>
  static KVTIDE_INLINE void add_group(const uint8_t* codes, const Staged* inputs, Totals* totals) {
    Dot::Sum dots[Rows][2];
    KVTIDE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      dots[row][0] = Dot::kIsShort ? inputs[row].start(0) : Dot::Sum(totals[row][0]);
      dots[row][1] = Dot::kIsShort ? inputs[row].start(0) : Dot::Sum(totals[row][1]);
    }
    KVTIDE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad, codes += sizeof(Pair)) {
      if constexpr (Ahead) prefetch_near(codes + Ahead);
      const Dot::Weights both[2] = {Dot::weights(opaque(load<Bytes>(codes)) ^ kFlip),
                                    Dot::weights(opaque(load<Bytes>(codes + sizeof(Bytes))) ^ kFlip)};
      KVTIDE_UNROLL
      for (int row = 0; row < Rows; ++row) Dot::add(dots[row], both, inputs[row].values, quad);
    }
    KVTIDE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      KVTIDE_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        Total& total = totals[row][vector];
        const Dot::Sum dot = dots[row][vector];
        total = Dot::kIsShort ? total + Total(Dot::widen(dot, inputs[row].factor(0))) : Total(dot);
      }
    }
  }

  template <int Rows>
  static KVTIDE_INLINE void add_scaled(const Totals* totals, const uint8_t* scales, const Staged* staged, Pair* sums) {
    const Floats first = load(scales), second = load(scales + sizeof(Floats));
    KVTIDE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const float step = staged[row].step;
      sums[row].first = fma(__builtin_convertvector(totals[row][0], Floats), first * step, sums[row].first);
      sums[row].second = fma(__builtin_convertvector(totals[row][1], Floats), second * step, sums[row].second);
    }
  }

  static void finish(const Product& product, int panel, int first_row, int rows, const Pair* sums) {
    finish_panel(product, panel, first_row, rows, sums, {splat(1.0f), splat(1.0f)});
  }
};

}  // namespace kvtide::KVTIDE_ISA
