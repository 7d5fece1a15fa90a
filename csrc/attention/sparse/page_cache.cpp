#include "attention/sparse/page_cache.h"

#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

namespace kvtide {
namespace {

constexpr float kCooling = 0.8f;  // for each step
// A page is fetched ahead if it is this much hotter than the one that it would replace.
constexpr float kPredictionMargin = 0.3f;
constexpr float kPredictedShare = 0.125f;  // the most that a round fetches ahead, for each page that it needs

}  // namespace

PageCache::PageCache(const Pool& pool, const Shape& shape, int first_block, const BlockVersions& versions,
                     ThreadPool& threads)
    : pool_(pool),
      first_block_(first_block),
      kv_heads_(shape.kv_heads),
      page_bytes_(shape.format().bytes),
      versions_(versions),
      threads_(threads),
      layers_(shape.layers, Layer{{}, std::vector<int32_t>(size_t(first_block) * kv_heads_, kNone)}),
      seen_(first_block, BlockVersions::kNone) {}

void PageCache::start(std::span<const int32_t> spare_blocks, std::span<const std::span<const int32_t>> tables) {
  due_.clear(), arriving_.clear();  // of a step that failed
  reads_ = {};
  step_ += !tables.empty();
  for (const int block : spare_) {
    if (!std::ranges::binary_search(spare_blocks, block)) forget(block);
  }
  spare_.assign(spare_blocks.begin(), spare_blocks.end());
  const auto check = [&](int block) {
    if (const uint64_t version = versions_.of(block); std::exchange(seen_[block], version) != version) forget(block);
  };
  std::ranges::for_each(spare_, check);
  for (const std::span<const int32_t> table : tables) {
    if (const size_t end = std::ranges::max(table) + 1; end > seen_.size()) {
      for (Layer& layer : layers_) layer.entries.resize((end - first_block_) * kv_heads_);
      seen_.resize(end, BlockVersions::kNone);
    }
    for (const int block : table) {
      if (block >= first_block_) check(block);
    }
  }
}

OverflowReads PageCache::finish() {
  perform(arriving_);
  return reads_;
}

void PageCache::open(int layer) {
  // What arrives has no place in the tables yet, so it must not be in the layer whose places are given out next.
  if (!arriving_.empty() && layer == layer_) perform(arriving_);
  layer_ = layer;
  ++round_;
  num_needed_ = num_requested_ = 0;
  missing_.clear(), absent_.clear(), predicted_.clear();
}

void PageCache::want(Page page, float strength) {
  if (page.block < first_block_) return;
  Entry& own = entry(layer_, number(page));
  own.heat = cool(own) + strength;
  if (own.copy == kNone && std::exchange(own.wanted, round_) != round_) absent_.push_back(number(page));
}

void PageCache::need(Page page) {
  if (page.block < first_block_) return;
  Entry& own = entry(layer_, number(page));
  const bool is_new = std::exchange(own.needed, round_) != round_, is_missing = is_new && own.copy == kNone;
  num_needed_ += is_new;
  ++(is_missing ? reads_.misses : reads_.hits);
  if (is_missing) missing_.push_back(number(page));
}

void PageCache::request() {
  advise(std::span(missing_).subspan(num_requested_));
  num_requested_ = missing_.size();
}

void PageCache::load() {
  request();
  due_.swap(arriving_);
  place();
  advise(predicted_);
  perform(due_);
}

PageCache::Page PageCache::find(Page page) const {
  if (page.block < first_block_) return page;
  const int32_t copy = layers_[layer_].entries[number(page) - first_block_ * kv_heads_].copy;
  return copy == kNone ? page : Page{copy / kv_heads_, copy % kv_heads_};
}

uint8_t* PageCache::address(int layer, int32_t page) const {
  return pool_.data + page / kv_heads_ * pool_.block_bytes + (layer * kv_heads_ + page % kv_heads_) * page_bytes_;
}

// Brings its heat up to this step.
float PageCache::cool(Entry& entry) const {
  const uint32_t steps = step_ - std::exchange(entry.heated, step_);
  if (steps) entry.heat *= steps == 1 ? kCooling : std::pow(kCooling, float(steps));
  return entry.heat;
}

void PageCache::evict(int layer, int32_t copy) {
  const int32_t original = std::exchange(layers_[layer].originals[copy], kNone);
  if (original != kNone) entry(layer, original).copy = kNone;
}

// The copies in a block of the pool, or all that is known of one in the file.
void PageCache::forget(int block) {
  for (int layer = 0; layer < int(layers_.size()); ++layer) {
    for (int32_t page = block * kv_heads_; page < (block + 1) * kv_heads_; ++page) {
      const int32_t copy = block < first_block_ ? page : std::exchange(entry(layer, page), {}).copy;
      if (copy != kNone) evict(layer, copy);
    }
  }
}

// The hottest pages that have no copy take the places of the coldest that have one. A needed page that gets no place
// is read where it lies.
void PageCache::place() {
  entering_.clear(), leaving_.clear();
  for (const int32_t page : absent_) {
    const Entry& own = entry(layer_, page);
    const float heat = own.heat - (own.needed == round_ ? 0 : kPredictionMargin);
    if (heat > 0) entering_.push_back({heat, page});
  }
  if (entering_.empty()) return;
  for (const int block : spare_) {
    for (int32_t copy = block * kv_heads_; copy < (block + 1) * kv_heads_; ++copy) {
      const int32_t original = layers_[layer_].originals[copy];
      if (original == kNone) {
        leaving_.push_back({0, copy});
      } else if (Entry& own = entry(layer_, original); own.needed != round_) {
        leaving_.push_back({cool(own), copy});
      }
    }
  }
  std::ranges::make_heap(entering_);
  std::ranges::make_heap(leaving_, std::greater());
  while (!entering_.empty() && !leaving_.empty() && entering_[0].heat > leaving_[0].heat) {
    const int32_t page = entering_[0].page, copy = leaving_[0].page;
    std::ranges::pop_heap(entering_), entering_.pop_back();
    const bool is_needed = entry(layer_, page).needed == round_;
    if (!is_needed && predicted_.size() >= kPredictedShare * num_needed_) continue;
    std::ranges::pop_heap(leaving_, std::greater()), leaving_.pop_back();
    evict(layer_, copy);
    (is_needed ? due_ : arriving_).push_back({layer_, page, copy});
    if (!is_needed) predicted_.push_back(page);
  }
}

// The system starts to read them, and nobody waits.
void PageCache::advise(std::span<int32_t> pages) {
  static const size_t system_page = sysconf(_SC_PAGESIZE);
  std::ranges::sort(pages);
  reads_.bytes += pages.size() * page_bytes_;
  threads_.run(int(pages.size()), [&](int index, int) {
    uint8_t *start = address(layer_, pages[index]), *first = start - reinterpret_cast<uintptr_t>(start) % system_page;
    madvise(first, start + page_bytes_ - first, MADV_WILLNEED);
  });
}

void PageCache::perform(std::vector<Copy>& copies) {
  threads_.run(int(copies.size()), [&](int index, int) {
    const auto [layer, source, target] = copies[index];
    std::memcpy(address(layer, target), address(layer, source), page_bytes_);
  });
  for (const auto [layer, source, target] : copies) {
    entry(layer, source).copy = target;
    layers_[layer].originals[target] = source;
  }
  copies.clear();
}

}  // namespace kvtide
