// Keeps copies of the overflow's most wanted pages in the pool's spare blocks. It changes no result.
//
// Each layer has its own part of the spare blocks. A page's *heat* is a decaying sum of how strongly tokens wanted it,
// whether it was chosen or fell short. The hottest pages are kept. One that grows hot before it is chosen is likely to
// be chosen by the next token, and so is fetched while the model computes.
#pragma once

#include <vector>

#include "attention/sparse/block_versions.h"
#include "threads.h"

namespace kvtide {

class PageCache {
 public:
  struct Page {
    int block, kv_head;
  };

  // Blocks from `first_block` on are in the file.
  PageCache(const Pool& pool, const Shape& shape, int first_block, const BlockVersions& versions, ThreadPool& threads);

  // Every step starts and finishes. `tables` are those of its sequences that skip pages.
  void start(std::span<const int32_t> spare_blocks, std::span<const std::span<const int32_t>> tables);
  OverflowReads finish();

  // A round is some tokens in one layer. They `want` and `need` pages, and then `load` ends it.
  void open(int layer);
  // `strength` is from 0 to 1.
  void want(Page page, float strength);
  void need(Page page);
  // Has the disk start on all that is needed so far.
  void request();
  void load();
  // Where to read the page, until the next `load`: its copy, or else itself.
  Page find(Page page) const;

 private:
  static constexpr int32_t kNone = -1;

  // A layer's pages are numbered block * kv_heads + kv_head, be they in the file or in the pool.
  struct Entry {
    int32_t copy = kNone;
    float heat = 0;
    uint32_t heated = 0, needed = 0, wanted = 0;  // a step, and two rounds
  };
  struct Layer {
    std::vector<Entry> entries;      // for each page of the file
    std::vector<int32_t> originals;  // for each page of the pool
  };
  struct Copy {
    int layer;
    int32_t source, target;
  };
  struct Ranked {
    float heat;
    int32_t page;
    auto operator<=>(const Ranked&) const = default;
  };

  int32_t number(Page page) const { return page.block * kv_heads_ + page.kv_head; }
  Entry& entry(int layer, int32_t page) { return layers_[layer].entries[page - first_block_ * kv_heads_]; }
  uint8_t* address(int layer, int32_t page) const;
  float cool(Entry& entry) const;
  void evict(int layer, int32_t copy);
  void forget(int block);
  void place();
  void advise(std::span<int32_t> pages);
  void perform(std::vector<Copy>& copies);

  const Pool pool_;
  const int first_block_, kv_heads_;
  const size_t page_bytes_;
  const BlockVersions& versions_;
  ThreadPool& threads_;

  std::vector<Layer> layers_;
  std::vector<uint64_t> seen_;  // for each block, the version that `layers_` describes
  std::vector<int32_t> spare_;  // increasing
  uint32_t step_ = 0, round_ = 0;
  OverflowReads reads_;

  int layer_ = 0, num_needed_ = 0;
  std::vector<int32_t> missing_, absent_, predicted_;  // of the round's pages: needed, wanted, and fetched ahead
  size_t num_requested_ = 0;                           // of `missing_`
  std::vector<Ranked> entering_, leaving_;
  std::vector<Copy> due_, arriving_;  // to make now, and at the end of the next round
};

}  // namespace kvtide
