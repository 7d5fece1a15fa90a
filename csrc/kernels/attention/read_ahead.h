// Prefetches the span that a thread reads next, a line at a time, all through the arithmetic of the one before.
#pragma once

#include "kernels/attention/table.h"
#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

// It takes the pages in turn, because a core fetches eight streams half again as fast as one.
class ReadAhead {
 public:
  static constexpr bool kFetches = true;

  // `pages` are as list_pages gives them. Meanwhile `passes` pages will be read, counting each time.
  ReadAhead(const uint16_t* const* pages, int passes) {
    int count = kSpanPages;
    while (count > 1 && pages[0] == pages[1]) ++pages, --count;
    while (count > 1 && pages[count - 1] == pages[count - 2]) --count;
    end_ = pages + count;
    first_ = next_ = -count;
    step_ = passes > count ? (kLineBytes * count + passes - 1) / passes : kLineBytes;
  }

  // For so many bytes that were read.
  template <int Size>
  KVTIDE_INLINE void advance() {
    KVTIDE_UNROLL
    for (int at = 0; at < Size; at += kLineBytes) {
      prefetch_far(reinterpret_cast<const uint8_t*>(end_[next_]) + offset_);
      if (++next_ == 0) next_ = first_, offset_ += (step_ * min(Size, kLineBytes) + kLineBytes - 1) / kLineBytes;
    }
  }

  void stop() { step_ = 0; }
  bool is_stopped() const { return step_ == 0; }

 private:
  const uint16_t* const* end_;
  ptrdiff_t first_, next_;  // pages, counted from the end
  size_t offset_ = 0, step_;
};

// Stands in for one that has stopped, at no cost.
struct NoReadAhead {
  static constexpr bool kFetches = false;
  template <int Size>
  void advance() {}
};

// Brings what is read next from the second-level cache to the first.
template <int Size>
KVTIDE_INLINE void prefetch_on(const uint8_t*& next) {
  KVTIDE_UNROLL
  for (int at = 0; at < Size; at += kLineBytes) prefetch_near(next + at);
  next += Size;
}

}  // namespace kvtide::KVTIDE_ISA
