// How a file's quantized weights lie in a panel. No value is changed on the way in.
//
// A panel is a series of stretches of 256 inputs, of which the last may be short. A stretch is a header with its
// scales, then its codes, as [group of 32 inputs][plane][column][4]. Codes of n bits fill n planes.
#pragma once

#include "kernels/panel.h"

namespace kvtide::KVTIDE_ISA {

constexpr int kQuads = kGroup / 4;
constexpr int kStretchGroups = kStretch / kGroup;

// The places of a header's arrays, each [scale group][column]. With factors, a column has one scale and one offset.
struct Header {
  int count, spans;  // of scale groups, and of scales
  int offsets, factors, offset_factors, zeros, bytes;

  KVTIDE_INLINE Header(const Scheme& scheme, int groups) {
    count = (groups * kGroup + scheme.group - 1) >> __builtin_ctz(scheme.group);
    spans = scheme.has_factors ? 1 : count;
    const int floats = spans * kPanelWidth * kScaleBytes[int(scheme.scale_type)], small = count * kPanelWidth;
    offsets = floats;
    factors = offsets + scheme.has_offsets * floats;
    offset_factors = factors + (scheme.has_factors && !scheme.pairs_factors) * small;
    zeros = offset_factors + (scheme.has_factors && scheme.has_offsets) * small;
    bytes = (zeros + scheme.has_zeros * small + sizeof(Words) - 1) & -sizeof(Words);
  }
};

KVTIDE_INLINE int stretch_bytes(const Scheme& scheme, int groups = kStretchGroups) {
  return Header(scheme, groups).bytes + groups * scheme.bits * sizeof(Pair);
}

inline size_t coded_panel_bytes(const Matrix& matrix) {
  const int rest = matrix.groups % kStretchGroups;
  return size_t(matrix.groups / kStretchGroups) * stretch_bytes(matrix.scheme) +
         (rest ? stretch_bytes(matrix.scheme, rest) : 0);
}

// A group's eight quads of codes, in `Bits` planes. A plane's byte holds as many whole codes as fit, and the bits that
// all planes have left over make the other codes.
template <int Bits>
struct Planes {
  static constexpr int kBits = Bits;

  template <int Quad, int Done = 0>
  static KVTIDE_INLINE Words read(const uint8_t* planes) {
    constexpr Piece piece = piece_of(Quad, Done);
    const Words stored = load<Words>(planes + piece.plane * sizeof(Pair));
    const Words moved =
        piece.shift >= Done ? stored >> max(piece.shift - Done, 0) : stored << max(Done - piece.shift, 0);
    const Words bits = moved & ones(piece.bits) << Done;
    if constexpr (Done + piece.bits < Bits) return bits | read<Quad, Done + piece.bits>(planes);
    return bits;
  }

  // The planes start as zeros.
  template <int Quad, int Done = 0>
  static KVTIDE_INLINE void write(Words codes, Words (&planes)[Bits]) {
    constexpr Piece piece = piece_of(Quad, Done);
    planes[piece.plane] |= (codes >> Done & ones(piece.bits)) << piece.shift;
    if constexpr (Done + piece.bits < Bits) write<Quad, Done + piece.bits>(codes, planes);
  }

 private:
  struct Piece {
    int plane, shift, bits;
  };

  static constexpr uint32_t ones(int bits) { return ((1u << bits) - 1) * 0x01010101; }

  // Where a quad's codes go on from their bit `done`.
  static constexpr Piece piece_of(int quad, int done) {
    const int whole = 8 / Bits, spare = max(8 % Bits, 1), at = (quad - whole * Bits) * Bits + done;
    if (quad < whole * Bits) return {quad / whole, quad % whole * Bits, Bits};
    return {at / spare, whole * Bits + at % spare, min(spare - at % spare, Bits - done)};
  }
};

template <class Body>
KVTIDE_INLINE void with_planes(int bits, const Body& body) {
  [&]<int... Bits>(std::integer_sequence<int, Bits...>) {
    ((bits == Bits ? body(Planes<Bits>()) : void()), ...);
  }(std::integer_sequence<int, 2, 3, 4, 5, 6, 8>());
}

// Calls body.operator()<0>() to <Count - 1>().
template <int Count, class Body>
KVTIDE_INLINE void repeat(const Body& body) {
  if constexpr (Count > 1) repeat<Count - 1>(body);
  body.template operator()<Count - 1>();
}

// Levels that are not the codes themselves: level = unit * (byte - bias).
struct LevelTable {
  uint8_t bytes[16];
  int bias, top;
  float unit;
};

constexpr LevelTable kIq4{{1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}, 128, 241, 1};
constexpr LevelTable kE2m1{{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}, 12, 24, 0.5f};

KVTIDE_INLINE const LevelTable* table_of(const Scheme& scheme) {
  return scheme.levels == Levels::kIq4 ? &kIq4 : scheme.levels == Levels::kE2m1 ? &kE2m1 : nullptr;
}

// An e4m3 number's bits are those of a float16 that is this many times smaller, subnormal numbers too.
constexpr float kE4m3Unit = 256;

// Each half of a 16-bit lane is a code. They become the bits of as many float16s.
template <int Half>
KVTIDE_INLINE Pair widen_e4m3(Words codes) {
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  uint16_t halves[kPanelWidth];
  store(halves, Words(Shorts(Half ? codes : codes << 8) >> 1) & 0xbf80bf80);
  return load_half_pair(halves);
}

// Float8 codes lie as [pair of inputs][column][2] instead, which is the order that widen_e4m3 gives.
KVTIDE_INLINE int e4m3_place(int input, int column) { return (input / 2 * kPanelWidth + column) * 2 + input % 2; }

// A stretch's header as floats, in two vectors for each scale group: weight = scale * (level - zero) - offset.
struct Scales {
  static constexpr int kMost = 2 * kStretch / kMinScaleGroup;
  Floats scales[kMost], offsets[kMost];

  KVTIDE_INLINE void read(const Scheme& scheme, const Header& header, const uint8_t* stretch) {
    widen(scheme.scale_type, stretch, header.spans, scales);
    if (scheme.has_offsets) widen(scheme.scale_type, stretch + header.offsets, header.spans, offsets);
    if (!scheme.has_factors) return;
    if (scheme.pairs_factors) {
      spread(stretch + header.factors, header.count, scales, [](Ints both) { return both & 15; });
      spread(stretch + header.factors, header.count, offsets, [](Ints both) { return both >> 4; });
      return;
    }
    spread(stretch + header.factors, header.count, scales,
           [](Ints stored) { return stored - 128; });  // stored with 128 added
    if (scheme.has_offsets)
      spread(stretch + header.offset_factors, header.count, offsets, [](Ints own) { return own; });
  }

  // Moves what each zero has beyond `centre` into the offsets.
  KVTIDE_INLINE void fold_zeros(const Scheme& scheme, const Header& header, const uint8_t* stretch, int centre) {
    if (!scheme.has_zeros && scheme.has_offsets && scheme.zero == centre) return;
    for (int at = 0; at < 2 * header.count; ++at) {
      const Floats beyond = zeros(scheme, header, stretch, at) - float(centre);
      offsets[at] = fma(beyond, scales[at], scheme.has_offsets ? offsets[at] : Floats{});
    }
  }

  static KVTIDE_INLINE Floats zeros(const Scheme& scheme, const Header& header, const uint8_t* stretch, int at) {
    return to_floats(scheme.has_zeros ? load_bytes(stretch + header.zeros + at * kLanes) : splat(scheme.zero));
  }

 private:
  static KVTIDE_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

  template <class Decode>
  static KVTIDE_INLINE void spread(const uint8_t* factors, int count, Floats* target, const Decode& decode) {
    const Floats first = target[0], second = target[1];
    for (int at = 0; at < count; ++at, factors += kPanelWidth, target += 2) {
      target[0] = first * to_floats(decode(load_bytes(factors)));
      target[1] = second * to_floats(decode(load_bytes(factors + kLanes)));
    }
  }

  static KVTIDE_INLINE void widen(ScaleType type, const uint8_t* source, int count, Floats* target) {
    const auto* halves = reinterpret_cast<const uint16_t*>(source);
    if (type == ScaleType::kFloat16) {
      for (int at = 0; at < 2 * count; at += 2) {
        target[at] = load_halves(halves + at * kLanes), target[at + 1] = load_halves(halves + (at + 1) * kLanes);
      }
    } else {
      widen_others(type, source, 2 * count, target);
    }
  }

  static void widen_others(ScaleType type, const uint8_t* source, int count, Floats* target) {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    for (int at = 0; at < count; ++at, source += kLanes * kScaleBytes[int(type)]) {
      if (type == ScaleType::kE8m0) {
        const Ints exponent = load_bytes(source);
        target[at] = Floats(exponent << 23 | (((exponent == 0) | (exponent == 255)) & 1 << 22));
      } else {
        target[at] = type == ScaleType::kFloat32 ? load(source)
                                                 : Floats(__builtin_convertvector(load<Halves>(source), Words) << 16);
      }
    }
  }
};

}  // namespace kvtide::KVTIDE_ISA
