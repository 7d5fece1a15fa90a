// Attention for the tokens that have a read budget: it scores their pages, chooses, and reads the chosen ones.
// sketches.py is the definition.
#pragma once

#include <optional>
#include <vector>

#include "attention/paged_attention.h"
#include "attention/sparse/page_cache.h"
#include "attention/sparse/sketch_store.h"

namespace kvtide {

// It serves the first group. AttentionLayers checks what it is given.
class SparseAttention {
 public:
  SparseAttention(AttentionContext& context, const Shape& shape);

  // Blocks have changed between steps. Any thread may call the first at any time.
  void note_write(int block) { versions_.advance(block); }
  void note_copy(int source, int target);
  int pages_per_block() const { return pages_per_block_; }
  size_t sketch_bytes() const { return sketches_.bytes(); }

  // Blocks from `first_file_block` on are in the overflow. `has_layers` is whether a budget holds for any layer.
  void plan(const Step& step, int first_file_block, bool has_layers);
  // Whether the step may read only some of this block's pages for this sequence, where a budget holds.
  bool may_skip(int sequence, int block) const;
  // Each takes what PagedAttention::run returns for the layer.
  void sketch(const Attention& attention, int layer);
  void run(const Attention& attention, int layer, bool only_drawn);
  OverflowReads finish();

 private:
  struct Token {
    int index, end_row, num_chosen;
    const int32_t* table;
    size_t first_sketch;  // of its candidates, in `candidates_`
    bool is_drawn;

    int num_candidates() const { return ceil_div(end_row, kPageRows) - kCertainPages; }
    int certain_block(int at) const { return table[at ? num_candidates() + at : 0]; }
    size_t stride() const { return round_up(num_candidates(), kSketchGroup); }
  };
  // One KV head of one token in a round. To the kernels it is a short sequence: its first span has the pages that are
  // always read, and the chosen ones follow from the second span on.
  struct Reader {
    const Token* token;
    int kv_head;
    float *scores, *shares;
    int32_t* pages;
    Query certain, chosen;
    float threshold = 0;  // the least share that was chosen

    std::span<int32_t> chosen_pages() const { return {pages + kSpanPages, pages + chosen.end_row / kPageRows}; }
  };
  struct Span {
    AttentionTask task;
    int kv_head;
  };

  int32_t address(PageCache::Page page) const;
  void run_round(const Attention& attention, int layer);
  void lay_out(const Attention& attention);
  void score(int layer);
  void choose(Reader& reader);
  void fetch();
  void attend_chosen();
  void attend(const Span& span, int thread) const;
  void chain_spans();

  AttentionContext& context_;
  const AttentionKernels& kernels_ = context_.kernels;
  ThreadPool& threads_ = context_.threads;
  const Shape shape_;
  const int pages_per_block_;
  BlockVersions versions_;
  SketchStore sketches_{shape_, versions_};
  std::optional<PageCache> cache_;

  // Of the step.
  std::vector<Token> tokens_;
  std::vector<bool> skips_;                      // for each sequence, whether all its tokens do
  std::vector<const uint8_t*> candidates_;       // the sketches of each sequence's, end to end
  std::vector<std::pair<int, uint8_t*>> stale_;  // blocks to sketch, increasing
  bool reads_file_ = false;

  // Of the round: as many tokens as its memory allows.
  std::vector<const Token*> round_;
  std::vector<Reader> readers_;
  std::vector<Attention> heads_;  // for each KV head, the layer as a pool of single pages
  std::vector<int32_t> pages_;
  std::vector<Span> spans_;
  std::vector<SketchTask> scoring_;
  std::vector<int> order_;  // of the first stage: into `scoring_`, or the complement of a place in `spans_`
  float* scratch_ = nullptr;
  size_t thread_stride_ = 0;
};

}  // namespace kvtide
