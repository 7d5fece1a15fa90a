// Counts the writes to each block, so that whatever is derived from a block can tell that it is stale.
#pragma once

#include <atomic>
#include <vector>

#include "attention/shape.h"

namespace kvtide {

class BlockVersions {
 public:
  static constexpr uint64_t kNone = 0;  // no block has it

  explicit BlockVersions(int blocks) : writes_(blocks) {}

  uint64_t of(int block) const { return writes_[block].load(std::memory_order_relaxed) + 1; }
  // Any thread may call it.
  void advance(int block) { writes_[block].fetch_add(1, std::memory_order_relaxed); }

  // For all that the step writes in the first group. A block that serves another part comes back to it by a write.
  void advance(const Step& step, int pages_per_block) {
    const GroupRows& rows = step.rows[0];
    for (size_t sequence = 0, token = 0; sequence < rows.row_counts.size(); ++sequence) {
      for (int left = step.token_counts[sequence]; left > 0; --left, ++token) {
        if (rows.row_counts[sequence]) advance(rows.slots[token] / kPageRows);
      }
    }
    for (const PageLists& lists : step.page_lists) {
      for (int head = 0; head < int(lists.row_counts.size()); ++head) {
        const int end = lists.row_counts[head], first = end - step.token_counts[lists.sequence];
        for (int page = first / kPageRows; page * kPageRows < end; ++page) {
          advance(lists.of(head)[page] / pages_per_block);
        }
      }
    }
  }

 private:
  std::vector<std::atomic<uint64_t>> writes_;
};

}  // namespace kvtide
