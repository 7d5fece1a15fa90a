// Products of a file's integer codes with the inputs of inputs.h.
#pragma once

#include "kernels/codes/inputs.h"

namespace kvtide::KVTIDE_ISA {

// Turns stored codes into what Dot multiplies. `Bits` is 0 for four bits that pick a level from a table.
template <int Bits>
struct Decoder {
  using Stored = Planes<Bits ? Bits : 4>;
  static constexpr int kGroupBytes = Stored::kBits * sizeof(Pair);

  uint8_t levels[16];
  uint8_t to_signed;

  KVTIDE_INLINE Decoder(const Scheme& scheme, int centre) : to_signed(uint8_t(128 - centre)) {
    if constexpr (Bits == 0) std::memcpy(levels, table_of(scheme)->bytes, sizeof levels);
  }

  template <int Quad>
  KVTIDE_INLINE Dot::Weights read(const uint8_t* group, int vector) const {
    Bytes bytes = Bytes(Stored::template read<Quad>(group + vector * sizeof(Words)));
    if constexpr (Bits == 0) bytes = look_up(levels, bytes);
    return Dot::weights(Dot::kIsSigned ? bytes + to_signed : bytes);
  }
};

template <int... Bits, class Body>
KVTIDE_INLINE bool with_decoder(const Scheme& scheme, int centre, const Body& body) {
  [[maybe_unused]] const int bits = table_of(scheme) ? 0 : scheme.bits;
  return ((bits == Bits && (body(Decoder<Bits>(scheme, centre)), true)) || ...);
}

using GroupWeights = Dot::Weights[kQuads][2];

inline void decode_groups(const Scheme& scheme, int centre, const uint8_t* codes, int groups, GroupWeights* target) {
  with_decoder<0, 2, 3, 4, 5, 6, 8>(scheme, centre, [=](auto decoder) {
    for (int at = 0; at < 2 * groups; ++at) {
      Dot::Weights quads[kQuads];  // all are read first, since a store might change the codes for all GCC knows
      repeat<kQuads>([&]<int Quad>() __attribute__((always_inline)) {
        quads[Quad] = decoder.template read<Quad>(codes + at / 2 * decoder.kGroupBytes, at % 2);
      });
      KVTIDE_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) target[at / 2][quad][at % 2] = quads[quad];
    }
  });
}

// The products of `Run` inputs are added up before they are widened, and those of `Scaled` before they become floats.
// A few rows read codes of the `Streamed` bits where they lie. Otherwise they are decoded once for a block of rows.
template <int Run, int Scaled, bool Centred, bool Offsets, int... Streamed>
struct IntegerCodes {
  using Inputs = CodeInputs<Run, Centred, Offsets>;
  using Staged = typename Inputs::Staged;
  static_assert(!Offsets || Run == Scaled);
  static constexpr int kBlockRows = 64;
  static constexpr int kRowsAtOnce = 4;
  static constexpr int kStreamedRows = kMaxStreamedRows ? 2 : 1;  // more run out of registers

  int centre;  // what the integer products subtract from each decoded byte

  static Tiling tiling(const Matrix& matrix) {
    return {coded_panel_bytes(matrix), sizeof(Staged), kBlockRows, min(kMaxStreamedRows, kStreamedRows)};
  }

  void stage_row(const Product& product, int row) const {
    const LevelTable* table = table_of(product.matrix.scheme);
    Inputs::stage(product, row, centre, table ? table->unit : 1);
  }

  // Both ways add an output's groups in order, so they give the same bits.
  void multiply(const Product& product, int first_panel, int end_panel, int first_block, int end_block) const {
    const auto stream = [&](auto decoder) {
      const int apart =
          kMaxStreamedRows ? (end_panel - first_panel + kStreams - 1) / kStreams : end_panel - first_panel;
      for (int panel = first_panel; panel < first_panel + apart; ++panel) {
        const int streams = (end_panel - panel + apart - 1) / apart;
        with_rows<kStreamedRows>(product.rows,
                                 [&]<int Rows>() { multiply_streams<Rows>(product, decoder, panel, apart, streams); });
      }
    };
    if (product.rows <= kStreamedRows && with_decoder<Streamed...>(product.matrix.scheme, centre, stream)) return;
    for (int panel = first_panel; panel < end_panel; ++panel) {
      for (int block = first_block; block < end_block; ++block) multiply_block(product, panel, block);
    }
  }

 private:
  // Where a group's scales are, if a scale group is 2^shift inputs.
  struct GroupScales {
    const Scales& all;
    size_t places[2];

    KVTIDE_INLINE GroupScales(const Scales& scales, size_t group, int shift)
        : all(scales), places{2 * (group * kGroup >> shift), 2 * ((group * kGroup + kMinScaleGroup) >> shift)} {}
  };

  KVTIDE_INLINE void read_scales(const Scheme& scheme, const Header& header, const uint8_t* stretch,
                                 Scales& scales) const {
    scales.read(scheme, header, stretch);
    if constexpr (Offsets) scales.fold_zeros(scheme, header, stretch, centre);
  }

  // Few rows mostly wait for memory, and a core fetches several streams faster than one.
  template <int Rows, class Decode>
  __attribute__((noinline)) void multiply_streams(const Product& product, const Decode decoder, int first_panel,
                                                  int panels_apart, int streams) const {
    const Matrix& matrix = product.matrix;
    const Scheme scheme = matrix.scheme;
    constexpr int kStreamAhead = Decode::Stored::kBits < 8 ? 512 : 256;  // bytes, as measured
    const size_t apart = panels_apart * matrix.panel_bytes;
    const int shift = __builtin_ctz(scheme.group);
    const uint8_t* next = panel_at(matrix, first_panel);
    const auto* inputs = reinterpret_cast<const Staged*>(product.staged);
    Pair sums[kStreams][Rows] = {};
    Scales scales[kStreams];
    for (int stream = 0; stream < streams; ++stream) {
      for (int at = 0; at < kStreamAhead; at += kLineBytes) prefetch_near(next + stream * apart + at);
    }
    for (int first = 0; first < matrix.groups; first += kStretchGroups) {
      const int groups = min(kStretchGroups, matrix.groups - first);
      const Header header(scheme, groups);
      for (int stream = 0; stream < streams; ++stream) {
        const uint8_t* own = next + stream * apart;
        for (int at = 0; at < header.bytes; at += kLineBytes) prefetch_near(own + at + kStreamAhead);
        read_scales(scheme, header, own, scales[stream]);
      }
      next += header.bytes;
      for (int group = 0; group < groups; ++group, inputs += Rows, next += Decode::kGroupBytes) {
        const uint8_t* codes = next;
        for (int stream = 0; stream < streams; ++stream, codes += apart) {
          KVTIDE_UNROLL
          for (int at = 0; at < Decode::kGroupBytes; at += kLineBytes) prefetch_near(codes + at + kStreamAhead);
          const auto read = [&]<int Quad>(int vector)
                                __attribute__((always_inline)) { return decoder.template read<Quad>(codes, vector); };
          add_rows<Rows>(read, GroupScales(scales[stream], group, shift), inputs, sums[stream]);
          asm volatile("" ::: "memory");  // or GCC keeps the inputs for the next stream, and runs out of registers
        }
      }
    }
    for (int stream = 0; stream < streams; ++stream)
      finish(product, first_panel + stream * panels_apart, 0, Rows, sums[stream]);
  }

  // All rows are multiplied with a group before the next is read, so the staged rows are read in order.
  __attribute__((noinline)) void multiply_block(const Product& product, int panel, int block) const {
    const Matrix& matrix = product.matrix;
    const Scheme scheme = matrix.scheme;
    const int first_row = block * product.block_rows, rows = min(product.block_rows, product.rows - first_row);
    const auto* staged = reinterpret_cast<const Staged*>(product.staged) + size_t(first_row) * matrix.groups;
    prefetch_outputs(product, panel, first_row, rows);
    Pair sums[kBlockRows];
    for (int row = 0; row < rows; ++row) sums[row].first = sums[row].second = Floats{};
    // Each tile prefetches its share of the weights to come. In one burst, the prefetches would stall the arithmetic.
    const int size = stretch_bytes(scheme), tiles = kStretchGroups * ((rows + kRowsAtOnce - 1) / kRowsAtOnce);
    const int lines = (size + tiles * kLineBytes - 1) / (tiles * kLineBytes), step = (size - 1) / (tiles * lines) + 1;
    const uint8_t* stretch = panel_at(matrix, panel);
    for (int first = 0; first < matrix.groups; first += kStretchGroups, stretch += size) {
      const int groups = min(kStretchGroups, matrix.groups - first);
      const Header header(scheme, groups);
      Scales scales;
      GroupWeights weights[kStretchGroups];
      read_scales(scheme, header, stretch, scales);
      decode_groups(scheme, centre, stretch + header.bytes, groups, weights);
      add_stretch(weights, scales, groups, __builtin_ctz(scheme.group), staged + size_t(first) * product.block_rows,
                  product.block_rows, rows, sums, {stretch + size + 1024, lines, step});
    }
    finish(product, panel, first_row, rows, sums);
  }

  static void finish(const Product& product, int panel, int first_row, int rows, Pair* sums) {
    const Staged* staged = staged_row<Staged>(product, first_row);
    for (int row = 0; row < rows; ++row) sums[row].first *= staged[row].step, sums[row].second *= staged[row].step;
    finish_panel(product, panel, first_row, rows, sums, {splat(1.0f), splat(1.0f)});
  }

  struct Prefetches {
    const uint8_t* next;
    int count, step;
  };

  __attribute__((noinline)) static void add_stretch(const GroupWeights* weights, const Scales& scales, int groups,
                                                    int shift, const Staged* staged, int stride, int rows,
                                                    Pair* all_sums, Prefetches ahead) {
    for (int group = 0; group < groups; ++group, staged += stride, ++weights) {
      const Staged *inputs = staged, *end = staged + rows;
      Pair* sums = all_sums;
      const GroupScales own(scales, group, shift);
      const auto read = [&]<int Quad>(int vector)
                            __attribute__((always_inline)) { return opaque((*weights)[Quad][vector]); };
      const auto add = [&]<int Rows>() __attribute__((always_inline)) {
        int left = ahead.count;
        do prefetch_near(ahead.next), ahead.next += ahead.step;
        while (--left);
        add_rows<Rows>(read, own, inputs, sums);
        inputs += Rows, sums += Rows;
        asm volatile("" ::: "memory");  // or GCC copies the weights to the stack
      };
      with_rows<kRowsAtOnce - 1>(rows % kRowsAtOnce, add);
      while (inputs < end) add.template operator()<kRowsAtOnce>();
    }
  }

  template <int Rows, class Read>
  static KVTIDE_INLINE void add_rows(const Read& read, const GroupScales& scales, const Staged* inputs, Pair* sums) {
    Dot::Sum dots[Rows][2];
    Dot::Total totals[Rows][2];
    repeat<kQuads>([&]<int Quad>() __attribute__((always_inline)) {
      constexpr int at = 4 * Quad, run = at / Run;
      const Dot::Weights both[2] = {read.template operator()<Quad>(0), read.template operator()<Quad>(1)};
      KVTIDE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        if constexpr (at % Run == 0) dots[row][0] = dots[row][1] = inputs[row].start(run);
        Dot::add(dots[row], both, inputs[row].values, Quad);
      }
      if constexpr ((at + 4) % Run == 0) {
        KVTIDE_UNROLL
        for (int row = 0; row < Rows; ++row) {
          KVTIDE_UNROLL
          for (int vector = 0; vector < 2; ++vector) {
            const Dot::Total total = Dot::widen(dots[row][vector], inputs[row].factor(run));
            totals[row][vector] = at % Scaled < Run ? total : totals[row][vector] + total;
          }
        }
      }
      if constexpr ((at + 4) % Scaled == 0) {
        KVTIDE_UNROLL
        for (int vector = 0; vector < 2; ++vector) {
          const Floats scale = opaque(scales.all.scales[scales.places[at / Scaled * Scaled / kMinScaleGroup] + vector]);
          const Floats offset =
              Offsets ? opaque(scales.all.offsets[scales.places[at / Scaled * Scaled / kMinScaleGroup] + vector])
                      : Floats{};
          KVTIDE_UNROLL
          for (int row = 0; row < Rows; ++row) {
            Floats& sum = vector ? sums[row].second : sums[row].first;
            const Floats shifted = Offsets ? fma(inputs[row].total(run), offset, sum) : sum;
            sum = fma(__builtin_convertvector(totals[row][vector], Floats), scale, shifted);
          }
        }
      }
    });
  }
};

// Picks the kernel with the longest runs whose sums cannot overflow.
template <class Body>
KVTIDE_INLINE auto with_integer_codes(const Scheme& scheme, const Body& body) {
  const LevelTable* table = table_of(scheme);
  const int top = table ? table->top : (1 << scheme.bits) - 1, zero = table ? table->bias : scheme.zero;
  const auto fits = [&](int run, int centre) {
    const int reach = max(centre, top - centre);
    return run <= scheme.group && centre <= 128 && top - centre <= 127 &&
           (!Dot::kIsShort || run == 8 || run / 2 * 127 * reach <= INT16_MAX);
  };
  if (!scheme.has_zeros && !scheme.has_offsets) {
    if constexpr (Dot::kIsShort) {
      if (fits(32, zero)) return body(IntegerCodes<32, 32, true, false, 0, 4, 5>{zero});
    } else {
      if (fits(32, zero)) return body(IntegerCodes<32, 32, true, false, 0, 4, 5, 8>{zero});
    }
    if (fits(16, zero)) return body(IntegerCodes<16, 16, true, false, 3, 6>{zero});
    if constexpr (Dot::kIsShort) {
      if (fits(8, zero) && scheme.group >= kGroup) return body(IntegerCodes<8, 32, true, false, 0, 8>{zero});
    }
  }
  if (fits(32, 0)) return body(IntegerCodes<32, 32, false, true, 4>{0});
  if (fits(16, 0)) return body(IntegerCodes<16, 16, false, true, 2, 5>{0});
  constexpr int kShortest = Dot::kIsShort ? 8 : 16;
  return body(IntegerCodes<kShortest, kShortest, true, true, 8>{128});
}

}  // namespace kvtide::KVTIDE_ISA
