// What the attention kernels are handed, and their table. Only plain data, as in kernels.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvtide {

constexpr int kPageRows = 32;   // BLOCK_TOKENS
constexpr int kSpanRows = 256;  // attention takes a softmax over each span of rows, then folds the spans in order
constexpr int kSpanPages = kSpanRows / kPageRows;
constexpr int kMaxHeadDim = 512;
constexpr int kAttentionStride = 544;  // of scratch rows: holds a span or a partial, and is no power of two
// Scratch rows that hold a span's keys as 16-bit integers, and their steps.
constexpr int kShortKeyRows = kSpanRows * (kMaxHeadDim / 2 + 1) / kAttentionStride + 1;

// As in layout.py and pages.py.
constexpr int kFineRows = 2, kHeaderBytes = 4, kAnchorTokens = 256, kAnchors = 4096, kNoFine = 0x88;
constexpr int kProfileRows = 5;  // key means and scales, value means and scales, query means

// As in sketches.py. A token under a read budget is certain to read its first page and its latest ones.
constexpr int kLatestPages = 2, kCertainPages = kLatestPages + 1, kSketchChannelBytes = kPageRows / 4 + 4;
// A sketch is its channels' float16 means, then their steps, then for each group of channels a word of codes a row.
constexpr int kSketchGroup = 16;

// The keys of a page, or its values.
struct PageSide {
  int bits, row_bytes;
  int headers, codes, fine;  // where they start, in bytes
};

struct PageFormat {
  bool is_coded;  // otherwise float16
  int stored_dim;
  PageSide keys, values;
  int bytes;
};

struct Attention {
  int heads, kv_heads, head_dim;
  bool is_latent;  // then each of the model's heads counts as two: for the rows' keys, and for their values
  bool has_keys;   // otherwise `qkv` has only queries
  bool value_norm;
  bool may_round;   // softmax weights come from quick_exp2
  bool has_grids;   // queries and float16 keys are rounded as in grid.h
  int window;       // rows that a token sees, its own included
  uint16_t* pages;  // this layer's in block 0
  size_t block_stride;
  float* qkv;  // [token][queries, keys, values]
  size_t qkv_stride;
  const float *query_gain, *key_gain;  // optional
  const float* sinks;                  // optional; for each of the model's heads
  float epsilon;
  const float* query_scales;  // for each token; they include log2(e), so that scores come out in base 2
  const float* rotations;     // [token][cosines, sines]
  size_t rotation_stride;     // without RoPE it is 0, and the one row turns nothing
  float* mixed;               // [token][heads * head_dim]
  size_t mixed_stride;
  float* partials;  // [partial][head][partial_stride]
  int partial_stride;
  PageFormat format;
  // These serve coded pages only.
  const int32_t* positions;
  const float* profile;  // this layer's: [KV head][kProfileRows][stored_dim]
  const float* turns;    // [anchor][cosines, sines]
  size_t turn_stride;    // likewise
  float* staged;         // the queries, as rotate_and_store leaves them: [token][head][staged_stride]
  int staged_stride;     // two stored heads and a line
  // If set, `attend` also leaves its base-2 scores here, as [the task's query heads][score_stride], in whole spans.
  float* scores = nullptr;
  size_t score_stride = 0;
  int sketch_width = 0;  // channels, in whole groups
};

struct Query {
  int token;
  int end_row;        // one past its own
  int first_partial;  // of one for each span that it sees; negative if one task takes all its spans
};

// Queries that read the same pages in these spans.
struct AttentionTask {
  const Query* queries;
  int num_queries;
  const int32_t* blocks;  // from the sequence's row 0
  int first_span, end_span;
  int first_page, end_page;             // that any of the queries reads; other entries of `blocks` may be no blocks
  const AttentionTask* next = nullptr;  // for prefetching
};

// Some pages, for one token's queries of one KV head.
struct SketchTask {
  int token, kv_head;
  const uint8_t* const* sketches;  // each is `offset` further on
  size_t offset;
  int num_pages;
  // [query head][2][stride]: each page's highest score, then the sum of its rows' weights beside that score.
  float* scores;
  size_t stride;                     // holds whole groups
  const SketchTask* next = nullptr;  // for prefetching; it must be set
};

struct AttentionKernels {
  // Rotates one KV head's queries and key, and writes its key and value to the slot. False if they are out of range.
  bool (*rotate_and_store)(const Attention&, int token, int kv_head, int slot);
  // Codes a float16 page, whose rows are the tokens from 0 on.
  void (*quantize_page)(const Attention&, int kv_head, const uint16_t* halves, uint8_t* page);
  // Scratch: Shape::task_scratch.
  void (*attend)(const Attention&, const AttentionTask&, int kv_head, float* scratch);
  void (*fold_partials)(const Attention&, const Query&, int kv_head);
  // Adds the softmax of these rows' scores, which it overwrites, to `sums`. Both are padded to whole pages.
  // The sink takes its share, unless it is -inf.
  void (*add_softmax)(float* scores, int first_row, int end_row, float sink, float* sums);

  // Of a full page that is not its sequence's first.
  void (*sketch_page)(const Attention&, int kv_head, const uint16_t* page, uint8_t* sketch);
  void (*score_pages)(const Attention&, const SketchTask&);
  // Turns all of a token's `scores`, which it overwrites, into `stride` shares, padded with zeros. The first partial of
  // `certain` is that of the rows that are always read.
  void (*sum_shares)(const Attention&, const Query& certain, int kv_head, float* scores, int num_pages, size_t stride,
                     float* shares);
  // Of whole groups of shares. The greatest has rank 1.
  float (*nth_greatest)(const float* shares, size_t count, int rank);
};

}  // namespace kvtide
