// Estimates from their sketches how much attention pages will get, and ranks them. sketches.py is the definition.
//
// A row's score is query x (lowest level + step x code). So for each page, query x step is rounded to 8 bits and
// multiplied with the codes in integers. Pages go through each pass a vector's worth at a time: no page then waits
// for its own sums across lanes, and those of all pages cost little more than one.
#pragma once

#include "kernels/attention/partials.h"

namespace kvtide::KVTIDE_ISA {

// Lane i of the result joins all the lanes of vectors[i], which are overwritten.
template <int Distance = 1, class Join>
KVTIDE_INLINE Floats join_each(Floats (&vectors)[kLanes], const Join& join) {
  const Ints is_high = (lane_numbers() & Distance) != 0;
  KVTIDE_UNROLL
  for (int at = 0; at < kLanes / Distance; at += 2) {
    const Floats low = vectors[at], high = vectors[at + 1];
    vectors[at / 2] = join(is_high ? high : low, exchange<Distance>(is_high ? low : high));
  }
  if constexpr (2 * Distance < kLanes) return join_each<2 * Distance>(vectors, join);
  return vectors[0];
}

KVTIDE_INLINE Floats sum_each(Floats (&vectors)[kLanes]) {
  return join_each(vectors, [](Floats a, Floats b) { return a + b; });
}

// 2^(x * factor / 2^23) for x <= 0, up to 6% too high: a float's bits are nearly its logarithm.
KVTIDE_INLINE Floats rough_exp2(Floats x, Floats factor) {
  const Floats bits = max(fma(x, factor, splat(127 * 0x1p23f)), splat(27 * 0x1p23f));
  return Floats(__builtin_convertvector(bits, Ints));
}

// `Count` query heads against a task's pages.
template <int Count>
class SketchTile {
 public:
  SketchTile(const Attention& attention, int token, int first_head) : width_(attention.sketch_width) {
    const int size = attention.head_dim << attention.is_latent;
    for (int head = 0; head < Count; ++head) {
      std::memset(queries_[head] + width_ - kSketchGroup, 0, kSketchGroup * sizeof(float));
      copy_floats(attention.qkv + token * attention.qkv_stride + (first_head + head) * size, size, queries_[head]);
      for (int at = 0; at < width_; at += kLanes) {
        store(squares_[head] + at, load(queries_[head] + at) * load(queries_[head] + at));
      }
    }
  }

  void score(const SketchTask& task, float* target) {
    const uint8_t* lists[2][kLanes];
    list(task, 0, lists[0]);
    for (int first = 0; first < task.num_pages; first += kLanes) {
      const uint8_t **pages = lists[first / kLanes % 2], **upcoming = lists[1 - first / kLanes % 2];
      first + kLanes < task.num_pages ? list(task, first + kLanes, upcoming) : list(*task.next, 0, upcoming);
      measure(pages, upcoming);
      round_queries(pages);
      multiply(pages, upcoming);
      for (int head = 0; head < Count; ++head) {
        weigh(head, task.num_pages - first, target + 2 * head * task.stride + first, task.stride);
      }
    }
  }

 private:
  static constexpr int kRowVectors = kPageRows / kLanes, kStride = 2 * kMaxHeadDim + kSketchGroup;
  // The length of query x step becomes this. So no number is larger, and a sum of 1,024 products fits 16 bits.
  static constexpr float kLength = 126;

  // The last page stands in for those past the end.
  static KVTIDE_INLINE void list(const SketchTask& task, int first, const uint8_t** pages) {
    for (int at = 0; at < kLanes; ++at) pages[at] = task.sketches[min(first + at, task.num_pages - 1)] + task.offset;
  }

  static KVTIDE_INLINE Floats halves(const uint8_t* sketch, int at) {
    return load_halves(reinterpret_cast<const uint16_t*>(sketch) + at);
  }

  // Finds each page's score for codes of 0, and the unit in which its products will come.
  __attribute__((noinline)) void measure(const uint8_t* const* pages, const uint8_t* const* upcoming) {
    Floats bases[Count][kLanes], lengths[Count][kLanes];
    for (int page = 0, width = width_; page < kLanes; ++page) {
      Floats base[Count] = {}, length[Count] = {};
      for (int first = 0; first < width; first += kSketchGroup) {
        prefetch_near(upcoming[page] + 4 * first);
        KVTIDE_UNROLL
        for (int part = 0; part < kSketchGroup; part += kLanes) {
          const int at = first + part;
          const Floats step = halves(pages[page], width + at), square = step * step;
          const Floats lowest = fma(step, splat(-1.5f), halves(pages[page], at));
          KVTIDE_UNROLL
          for (int head = 0; head < Count; ++head) {
            base[head] = fma(load(queries_[head] + at), lowest, base[head]);
            length[head] = fma(load(squares_[head] + at), square, length[head]);
          }
        }
      }
      KVTIDE_UNROLL
      for (int head = 0; head < Count; ++head) bases[head][page] = base[head], lengths[head][page] = length[head];
    }
    for (int head = 0; head < Count; ++head) {
      bases_[head] = sum_each(bases[head]);
      // A root that is at most 7% too large serves as well as the true one.
      const Floats length = Floats((Words(max(sum_each(lengths[head]), splat(1e-30f))) >> 1) + (127 << 22));
      units_[head] = length * (1 / kLength);
      store(inverses_[head], kLength / length);
    }
  }

  __attribute__((noinline)) void round_queries(const uint8_t* const* pages) {
    for (int page = 0, width = width_; page < kLanes; ++page) {
      const uint8_t* steps = pages[page] + 2 * width;
      Floats inverses[Count];
      KVTIDE_UNROLL
      for (int head = 0; head < Count; ++head) inverses[head] = splat(inverses_[head][page]);
      for (int first = 0; first < width; first += kSketchGroup) {
        KVTIDE_UNROLL
        for (int part = 0; part < kSketchGroup; part += kLanes) {
          const int at = first + part;
          const Floats step = halves(steps, at);
          KVTIDE_UNROLL
          for (int head = 0; head < Count; ++head) {
            const Floats shifted = fma(load(queries_[head] + at) * step, inverses[head], splat(kRounder));
            store_bytes(rounded_[page][head] + at, Ints(shifted));
          }
        }
      }
    }
  }

  __attribute__((noinline)) void multiply(const uint8_t* const* pages, const uint8_t* const* upcoming) {
    constexpr uint32_t kMask = 0x03030303, kCentre = Dot::kIsSigned ? 0x80808080 : 0;
    const Dot::Scale one = Dot::scale(splat(1));
    for (int page = 0, width = width_; page < kLanes; ++page) {
      for (int row = 0; row < kPageRows; row += kPanelWidth) {
        const uint8_t *codes = pages[page] + 4 * (width + row), *soon = upcoming[page] + 4 * (width + row);
        Dot::Sum sums[Count][2];
        KVTIDE_UNROLL
        for (int head = 0; head < Count; ++head) sums[head][0] = sums[head][1] = Dot::start(0);
        for (int first = 0; first < width; first += kSketchGroup, codes += 4 * kPageRows, soon += 4 * kPageRows) {
          KVTIDE_UNROLL
          for (int at = 0; at < 4 * kPanelWidth; at += kLineBytes) prefetch_near(soon + at);
          const Words low = load<Words>(codes), high = load<Words>(codes + 4 * kLanes);
          KVTIDE_UNROLL
          for (int quad = 0; quad < 4; ++quad) {
            const Dot::Weights weights[] = {Dot::weights(Bytes((low >> 2 * quad & kMask) | kCentre)),
                                            Dot::weights(Bytes((high >> 2 * quad & kMask) | kCentre))};
            KVTIDE_UNROLL
            for (int head = 0; head < Count; ++head) {
              Dot::add(sums[head], weights, reinterpret_cast<const int8_t*>(rounded_[page][head] + first), quad);
            }
          }
        }
        KVTIDE_UNROLL
        for (int head = 0; head < Count; ++head) {
          products_[head][page][row / kLanes] = Dot::finish(sums[head][0], one);
          products_[head][page][row / kLanes + 1] = Dot::finish(sums[head][1], one);
        }
      }
    }
  }

  __attribute__((noinline)) void weigh(int head, int num_pages, float* target, size_t stride) {
    Floats each[kLanes];
    KVTIDE_UNROLL
    for (int page = 0; page < kLanes; ++page) {
      each[page] = products_[head][page][0];
      KVTIDE_UNROLL
      for (int at = 1; at < kRowVectors; ++at) each[page] = max(each[page], products_[head][page][at]);
    }
    const Floats peaks = join_each(each, [](Floats a, Floats b) { return max(a, b); });
    store(target, fma(peaks, units_[head], bases_[head]));
    alignas(kLineBytes) float highest[kLanes], factors[kLanes];
    store(highest, peaks);
    store(factors, units_[head] * 0x1p23f);
    KVTIDE_UNROLL
    for (int page = 0; page < kLanes; ++page) {
      const Floats peak = splat(unknown(highest)[page]), factor = splat(unknown(factors)[page]);
      each[page] = rough_exp2(products_[head][page][0] - peak, factor);
      KVTIDE_UNROLL
      for (int at = 1; at < kRowVectors; ++at) each[page] += rough_exp2(products_[head][page][at] - peak, factor);
    }
    constexpr float kUnbias = 0.97f;  // for rough_exp2
    store(target + stride, lane_numbers() < num_pages ? sum_each(each) * kUnbias : Floats{});
  }

  const int width_;
  alignas(kLineBytes) float queries_[Count][kStride], squares_[Count][kStride], inverses_[Count][kLanes];
  Floats bases_[Count], units_[Count];  // a lane for each page
  Floats products_[Count][kLanes][kRowVectors];
  alignas(kLineBytes) uint8_t rounded_[kLanes][Count][2 * kMaxHeadDim + kLineBytes];
};

KVTIDE_INLINE int query_heads(const Attention& attention) {
  return attention.heads / attention.kv_heads >> attention.is_latent;
}

inline void score_pages(const Attention& attention, const SketchTask& task) {
  constexpr int kMostHeads = 4;  // whose sums fit sixteen registers
  const int group = query_heads(attention), tiles = (group + kMostHeads - 1) / kMostHeads;
  for (int first = 0, each = (group + tiles - 1) / tiles; first < group; first += each) {
    with_rows<kMostHeads>(min(each, group - first), [&]<int Count>() {
      SketchTile<Count> tile(attention, task.token, task.kv_head * group + first);
      tile.score(task, task.scores + 2 * first * task.stride);
    });
  }
}

inline void sum_shares(const Attention& attention, const Query& certain, int kv_head, float* scores, int num_pages,
                       size_t stride, float* shares) {
  const int size = padded_head_dim(attention), group = query_heads(attention);
  std::memset(shares, 0, stride * sizeof(float));
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head, scores += 2 * stride) {
    const float* partial = partial_at(attention, certain, 0, head << attention.is_latent);
    float* weights = scores + stride;
    Floats peaks = splat(partial[size]), total{};
    for (int at = 0; at < num_pages; at += kLanes) peaks = max(load(scores + at), peaks);
    const Floats highest = max_across(peaks);
    for (int at = 0; at < num_pages; at += kLanes) {
      store(weights + at, load(weights + at) * exp2(load(scores + at) - highest));
      total += load(weights + at);
    }
    const float sink = attention.sinks ? sink_weight(attention.sinks[head], highest[0]) : 0;
    const Floats factor = 1.0f / (sum_across(total) + partial[size + 1] * exp2(partial[size] - highest) + sink);
    for (int at = 0; at < num_pages; at += kLanes) {
      const Floats sum = fma(load(weights + at), factor, load(shares + at));
      store(shares + at, sum > 0.0f ? sum : Floats{});  // never NaN, so that any rows give a valid choice
    }
  }
}

// Floats that are not negative are ordered as their bits are. Those are settled from the top, with no branch to miss.
inline float nth_greatest(const float* shares, size_t count, int rank) {
  int32_t found = 0;
  for (int32_t bit = 1 << 30; bit; bit >>= 1) {
    const Ints below = splat((found | bit) - 1);
    Ints above{};
#pragma GCC unroll 4
    for (size_t at = 0; at < count; at += kLanes) above -= load<Ints>(shares + at) > below;
    found |= sum_across(above)[0] >= rank ? bit : 0;
  }
  return __builtin_bit_cast(float, found);
}

}  // namespace kvtide::KVTIDE_ISA
