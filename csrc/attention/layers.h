// All of a model's attention layers, and the groups whose pages they keep in the pool.
#pragma once

#include <deque>
#include <memory>

#include "attention/sparse/sparse_attention.h"

namespace kvtide {

class Fetcher;

// Every method checks its arguments, and throws std::invalid_argument before it changes anything that a step reads.
class AttentionLayers {
 public:
  AttentionLayers(const Kernels& kernels, ThreadPool& threads, const Pool& pool, float epsilon);
  ~AttentionLayers();

  // Each returns the number of what it adds. `width` is that of a token's queries, keys and values.
  int add_group(const Shape& shape, Rope rope, GroupSettings settings);
  int add_layer(AttentionLayer layer, int width);
  int output_width(int layer) const;
  const Shape& shape(int group) const;

  // Blocks from `first_block` on are a mapped file, which ends at `end_block`: to touch a later one would be a SIGBUS.
  // The first call, which must follow the last `add_layer`, fixes `first_block`.
  void set_overflow(int first_block, int end_block);
  const Pool& usable_pool() const { return usable_; }  // without the blocks that the overflow file lacks

  // `step` has passed its own check, and must outlive the calls to `run`.
  void plan(const Step& step);
  // Rows are padded to whole groups. `qkv` is overwritten. `only_drawn` allows skipping tokens that no draw uses.
  void run(int layer, float* qkv, float* mixed, bool only_drawn = false);
  // Follows the step's last `run`.
  OverflowReads finish();
  // The sequences for which a `run` since `plan` met a key or value that is out of range, as in pages.py.
  std::vector<int32_t> out_of_range() const;

  // Copies rows of the first group, as if in order. An address is page * kPageRows + offset.
  void move_rows(std::span<const int64_t> sources, std::span<const int64_t> targets);
  // What is written to the pool from outside must be noted. Any thread may note a write, even during a step.
  void note_write(int block);
  void note_copy(int source, int target);
  size_t sketch_bytes() const { return sparse_ ? sparse_->sketch_bytes() : 0; }
  // Codes a dense float16 block. Once the groups are added, any thread may call it at any time.
  void quantize_block(int group, std::span<const uint16_t> halves, int first_position, std::span<uint16_t> block) const;

 private:
  // Whether a read budget holds for a layer of the first group with this window.
  bool attends_to_all(int window) const { return window >= rotations_[0].rope.trained_length; }

  AttentionContext context_;
  Pool usable_;
  int first_file_block_;
  std::deque<Rotations> rotations_;  // one for all groups with the same RoPE
  std::deque<PagedAttention> groups_;
  std::vector<std::vector<int>> windows_;  // for each group and layer of it: the widest that reads its pages
  std::vector<AttentionLayer> layers_;
  std::optional<SparseAttention> sparse_;  // from the first group on
  std::unique_ptr<Fetcher> fetcher_;
  const Step* step_ = nullptr;
};

}  // namespace kvtide
