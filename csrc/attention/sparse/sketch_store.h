// The memory of the sketches, and which of them are current. A block takes none until it is first sketched.
#pragma once

#include <cstring>
#include <vector>

#include "attention/sparse/block_versions.h"
#include "memory.h"

namespace kvtide {

class SketchStore {
 public:
  SketchStore(const Shape& shape, const BlockVersions& versions)
      : versions_(versions),
        heads_(size_t(shape.layers) * shape.kv_heads),
        page_bytes_(shape.sketch_width() * kSketchChannelBytes) {}

  size_t bytes() const { return arena_.bytes(); }
  // From a block's first sketch to that of a head, numbered as in PageLists.
  size_t offset(size_t head) const { return head * kRunBlocks * page_bytes_; }

  uint8_t* first_of(int block) {
    const size_t run = block / kRunBlocks;
    if (run >= runs_.size()) runs_.resize(run + 1);
    if (!runs_[run]) runs_[run] = arena_.allocate(offset(heads_));
    return runs_[run] + block % kRunBlocks * page_bytes_;
  }

  bool is_current(int block) const { return size_t(block) < made_of_.size() && made_of_[block] == versions_.of(block); }

  // All its sketches have been written.
  void set_current(int block) {
    if (size_t(block) >= made_of_.size()) made_of_.resize(block + 1, BlockVersions::kNone);
    made_of_[block] = versions_.of(block);
  }

  // After a block has been copied. One that moves to the overflow need not be read back to be sketched.
  void copy(int source, int target) {
    if (!is_current(source)) return;
    uint8_t *from = first_of(source), *to = first_of(target);
    for (size_t head = 0; head < heads_; ++head) std::memcpy(to + offset(head), from + offset(head), page_bytes_);
    set_current(target);
  }

 private:
  // A head's sketches for this many neighbouring blocks lie end to end, as a token reads them.
  static constexpr int kRunBlocks = 16;

  const BlockVersions& versions_;
  const size_t heads_, page_bytes_;
  Arena arena_;
  std::vector<uint8_t*> runs_;
  std::vector<uint64_t> made_of_;  // a version of each block
};

}  // namespace kvtide
