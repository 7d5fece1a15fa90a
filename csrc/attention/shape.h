// The shape of a group of attention layers, and whether a step's rows fit it.
#pragma once

#include "attention/page_format.h"
#include "step.h"

namespace kvtide {

// Strides count 16-bit numbers.
struct Shape {
  int layers, heads, kv_heads, head_dim;
  int key_bits = 16, value_bits = 16;
  bool is_latent = false;  // as in LatentSpec

  void check() const;
  // A latent head's query and result are twice as wide as a key, so the kernels take each half for a head.
  int parts() const { return is_latent ? 2 : 1; }
  int split_heads() const { return parts() * heads; }
  PageFormat format() const { return describe_page(head_dim, key_bits, value_bits); }
  int sketch_width() const { return round_up(parts() * head_dim, kSketchGroup); }
  size_t page_stride() const { return format().bytes / sizeof(uint16_t); }
  size_t layer_stride() const { return kv_heads * page_stride(); }
  size_t group_stride() const { return layers * layer_stride(); }
  // The floats that the kernels' `attend` needs for a task of this many tokens.
  size_t task_scratch(int tokens) const {
    return size_t(4 * (tokens * split_heads() / kv_heads + kMaxTileRows) + kShortKeyRows) * kAttentionStride;
  }
  int64_t pages_in(const Pool& pool) const { return pool.blocks * int64_t(pool.block_bytes / format().bytes); }
};

// Of a step that is otherwise checked. No layer of the group sees more than `window` rows.
void check_rows(const Step& step, size_t group, const Shape& shape, int window, const Pool& pool);
// Of a step whose rows are checked. `shape` is the first group's, and the overflow starts at `first_file_block`.
void check_budgets(const Step& step, const Shape& shape, const Pool& pool, int first_file_block);

}  // namespace kvtide
