// Puts codes into the panels of layout.h, and reads a row back.
#pragma once

#include "kernels/codes/layout.h"

namespace kvtide::KVTIDE_ISA {

// One column's share of a header. `first` counts stretches.
inline void pack_header(const Matrix& matrix, const Codes& codes, size_t row, int column, int first,
                        const Header& header, uint8_t* target) {
  const Scheme& scheme = matrix.scheme;
  const int size = kScaleBytes[int(scheme.scale_type)], per_stretch = kStretch / scheme.group;
  const int count = (matrix.inputs + scheme.group - 1) / scheme.group;
  const int spans = scheme.has_factors ? (matrix.inputs + kStretch - 1) / kStretch : count;
  const auto copy_floats = [&](const uint8_t* source, uint8_t* place) {
    const int start = scheme.has_factors ? first : first * per_stretch;
    source += (row * spans + start) * size, place += column * size;
    for (int at = 0; at < min(header.spans, spans - start); ++at, source += size, place += kPanelWidth * size) {
      size == 2   ? store(place, load<uint16_t>(source))
      : size == 4 ? store(place, load<uint32_t>(source))
                  : store(place, *source);
    }
  };
  copy_floats(codes.scales, target);
  if (scheme.has_offsets) copy_floats(codes.offsets, target + header.offsets);
  if (!scheme.has_factors && !scheme.has_zeros) return;
  for (int at = 0; at < min(header.count, count - first * per_stretch); ++at) {
    const size_t from = row * count + first * per_stretch + at;
    uint8_t* place = target + at * kPanelWidth + column;
    if (scheme.has_zeros) place[header.zeros] = codes.zeros[from];
    if (scheme.pairs_factors) {
      place[header.factors] = uint8_t(codes.factors[from] | codes.offset_factors[from] << 4);
    } else if (scheme.has_factors) {
      place[header.factors] = codes.factors[from] ^ 128;
      if (scheme.has_offsets) place[header.offset_factors] = codes.offset_factors[from];
    }
  }
}

// `codes` has a group's codes for each column.
inline void pack_group(const Scheme& scheme, const uint8_t (&codes)[kPanelWidth][kGroup], uint8_t* target) {
  if (scheme.levels == Levels::kE4m3) {
    for (int column = 0; column < kPanelWidth; ++column) {
      for (int at = 0; at < kGroup; at += 2) store(target + e4m3_place(at, column), load<uint16_t>(codes[column] + at));
    }
    return;
  }
  uint32_t quads[kQuads][kPanelWidth];
  for (int column = 0; column < kPanelWidth; ++column) {
    KVTIDE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) quads[quad][column] = load<uint32_t>(codes[column] + 4 * quad);
  }
  with_planes(scheme.bits, [&]<class Stored>(Stored) {
    for (int vector = 0; vector < 2; ++vector) {
      Words planes[Stored::kBits] = {};
      repeat<kQuads>(
          [&]<int Quad>() { Stored::template write<Quad>(load<Words>(quads[Quad] + vector * kLanes), planes); });
      for (int plane = 0; plane < Stored::kBits; ++plane)
        store(target + (2 * plane + vector) * sizeof(Words), planes[plane]);
    }
  });
}

inline void pack_codes(const Matrix& matrix, const Codes& codes, int panel) {
  uint8_t* target = panel_at(matrix, panel);
  int rows[kPanelWidth];
  for (int column = 0; column < kPanelWidth; ++column) rows[column] = source_row(matrix, panel, column);
  for (int first = 0; first < matrix.groups; first += kStretchGroups) {
    const int groups = min(kStretchGroups, matrix.groups - first);
    const Header header(matrix.scheme, groups);
    std::memset(target, 0, header.bytes);
    for (int column = 0; column < kPanelWidth; ++column) {
      if (rows[column] >= 0) pack_header(matrix, codes, rows[column], column, first / kStretchGroups, header, target);
    }
    target += header.bytes;
    for (int at = first * kGroup; at < (first + groups) * kGroup; at += kGroup) {
      uint8_t own[kPanelWidth][kGroup];
      for (int column = 0; column < kPanelWidth; ++column) {
        const uint8_t* source = codes.codes + size_t(max(rows[column], 0)) * matrix.inputs + at;
        if (rows[column] >= 0 && at + kGroup <= matrix.inputs) {
          std::memcpy(own[column], source, kGroup);
        } else {
          std::memset(own[column], 0, kGroup);
          if (rows[column] >= 0) std::memcpy(own[column], source, matrix.inputs - at);
        }
      }
      pack_group(matrix.scheme, own, target);
      target += matrix.scheme.bits * sizeof(Pair);
    }
  }
}

// Under UBSan, GCC 12 reads the wrong lane if the conditional itself is subscripted.
KVTIDE_INLINE float column_of(const Pair& pair, int column) {
  return column < kLanes ? pair.first[column] : pair.second[column - kLanes];
}

inline void read_levels(const Scheme& scheme, const uint8_t* group, int column, float (&levels)[kGroup]) {
  if (scheme.levels == Levels::kE4m3) {
    for (int at = 0; at < kGroup; at += 2) {
      const Words codes = load<Words>(group + e4m3_place(at, 0));
      levels[at] = column_of(widen_e4m3<0>(codes), column) * kE4m3Unit;
      levels[at + 1] = column_of(widen_e4m3<1>(codes), column) * kE4m3Unit;
    }
    return;
  }
  uint8_t codes[kGroup];
  with_planes(scheme.bits, [&]<class Stored>(Stored) {
    repeat<kQuads>([&]<int Quad>() {
      store(codes + 4 * Quad, Stored::template read<Quad>(group + column / kLanes * sizeof(Words))[column % kLanes]);
    });
  });
  const LevelTable* table = table_of(scheme);
  for (int at = 0; at < kGroup; ++at) {
    levels[at] = table ? table->unit * float(table->bytes[codes[at]] - table->bias) : codes[at];
  }
}

// Gives the bits that Codes.floats does.
inline void unpack_codes(const Matrix& matrix, int output, float* target) {
  const Scheme& scheme = matrix.scheme;
  const uint8_t* stretch = panel_at(matrix, output / kPanelWidth);
  const int column = output % kPanelWidth;
  for (int first = 0; first < matrix.inputs; first += kStretch, stretch += stretch_bytes(scheme)) {
    const int count = min(kStretch, matrix.inputs - first);
    const Header header(scheme, (count + kGroup - 1) / kGroup);
    Scales scales;
    scales.read(scheme, header, stretch);
    float levels[kGroup];
    for (int start = 0; start < count; start += kMinScaleGroup) {
      if (start % kGroup == 0) {
        read_levels(scheme, stretch + header.bytes + start / kGroup * scheme.bits * sizeof(Pair), column, levels);
      }
      const int own = start / scheme.group * 2 + column / kLanes, lane = column % kLanes;
      const float scale = scales.scales[own][lane];
      const float offset = scheme.has_offsets ? scales.offsets[own][lane] : 0;
      const float zero = Scales::zeros(scheme, header, stretch, own)[lane];
      for (int at = start; at < min(start + kMinScaleGroup, count); ++at) {
        target[matrix.order ? matrix.order[first + at] : first + at] = (levels[at % kGroup] - zero) * scale - offset;
      }
    }
  }
}

}  // namespace kvtide::KVTIDE_ISA
