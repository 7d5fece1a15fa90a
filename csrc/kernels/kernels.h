// What the kernels are handed, and the table of them that each instruction set fills in.
// Only plain data here: a function would be compiled once for each instruction set, and the linker would pick any.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvtide {

constexpr int kGroup = 32;      // inputs that share a scale; rows of activations are padded with zeros to a multiple
constexpr int kPageRows = 32;   // BLOCK_TOKENS
constexpr int kSpanRows = 256;  // attention takes a softmax over each span of rows, then folds the spans in order
constexpr int kSpanPages = kSpanRows / kPageRows;
constexpr int kMaxHeadDim = 256;
constexpr int kLineBytes = 64;

enum class Format { kBfloat16, kFloat16, kFloat32, kInt8, kInt4 };

// Weights in panels of two vectors' worth of outputs, each panel contiguous along the inputs.
// A gated matrix has gates in each panel's first vector, and their up projections in the second.
struct Matrix {
  Format format;
  bool gated;
  int inputs, outputs;
  int groups, panels;
  size_t panel_bytes;
  uint8_t* data;
  const float* smoothing;  // quantized formats: multiplies the inputs and divides the weights; padded with ones
};

// A matrix as the checkpoint has it: [outputs, inputs], all gates before all up projections.
struct Source {
  Format format;
  const void* data;
};

// y = residual + scale * (matrix(norm(x)) + bias).
struct Product {
  Matrix matrix;
  const float* x = nullptr;
  const float* gain = nullptr;  // if set, x is RMS-normalized first
  float epsilon = 0;
  const float* bias = nullptr;      // optional; padded as y is, and twice over if gated
  float scale = 1;                  // not for a gated matrix
  const float* residual = nullptr;  // optional; laid out as y
  float* y = nullptr;
  size_t y_stride = 0;
  int rows = 0;
  int block_rows = 0;         // rows that one pass over a panel serves
  uint8_t* staged = nullptr;  // x as the matrix's format wants it: [block][group][block_rows]
};

constexpr int kStreams = 4;

// How a format's kernel wants its work.
struct Tiling {
  size_t panel_bytes;
  int staged_bytes;  // for one group of one row
  int max_block_rows;
  int max_streamed_rows = 0;  // with no more rows than this, it reads kStreams panels side by side
};

// As in layout.py and pages.py.
constexpr int kFineRows = 2, kHeaderBytes = 4, kAnchorTokens = 256, kAnchors = 4096, kNoFine = 0x88;
constexpr int kProfileRows = 5;  // key means and scales, value means and scales, query means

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
  int window;       // rows that a token sees, its own included
  uint16_t* pages;  // this layer's in block 0
  size_t block_stride;
  float* qkv;  // [token][queries, keys, values]
  size_t qkv_stride;
  const float *query_gain, *key_gain;  // optional
  float epsilon;
  const float* query_scales;  // for each token; they include log2(e), so that scores come out in base 2
  const float* rotations;     // [token][cosines, sines]
  size_t turn_stride;         // of `rotations` and `turns`; without RoPE it is 0, and their one row turns nothing
  float* mixed;               // [token][heads * head_dim]
  size_t mixed_stride;
  float* partials;  // [partial][head][partial_stride]
  int partial_stride;
  PageFormat format;
  // These serve coded pages only.
  const int32_t* positions;
  const float* profile;  // this layer's: [KV head][kProfileRows][stored_dim]
  const float* turns;    // [anchor][cosines, sines]
  float* staged;         // the queries, as rotate_and_store leaves them: [token][head][staged_stride]
  int staged_stride;     // two stored heads and a line
  // If set, `attend` also leaves its base-2 scores here, as [the task's query heads][score_stride], in whole spans.
  float* scores = nullptr;
  size_t score_stride = 0;
};

struct Query {
  int token;
  int end_row;        // one past its own
  int first_partial;  // of one for each span; negative if one task takes all its spans
};

// Queries that read the same pages in these spans.
struct AttentionTask {
  const Query* queries;
  int num_queries;
  const int32_t* blocks;  // from the sequence's row 0
  int first_span, end_span;
  int end_page;                         // one past the last that any of the queries reads
  const AttentionTask* next = nullptr;  // for prefetching
};

// As DRAW and EDIT in step.py.
struct Draw {
  int32_t token_index, forced, num_logprobs, num_edits, top_k;
  float top_p, min_p, temperature, uniform;
};

struct Edit {
  int32_t token;
  float penalty, bias;
};

struct Outcome {
  int32_t* token;
  float* logprob;
  int32_t* top_tokens;
  float* top_logprobs;
};

constexpr int kAttentionStride = 288;  // of scratch rows: holds a span or a partial, and is no power of two
constexpr int kMaxTileRows = 12;

struct Kernels {
  int lanes;
  Tiling (*tiling)(Format, int groups);
  // Scratch: groups * (kGroup + 1) floats.
  void (*pack_panel)(const Matrix&, const Source&, int panel, float* scratch);
  // Writes one output's weights, padded.
  void (*unpack_row)(const Matrix&, int output, float* target);
  void (*stage_row)(const Product&, int row);
  // Stages a copy of a row that was staged in a block of its own.
  void (*copy_staged)(const Product&, int row, const uint8_t* source);
  void (*multiply)(const Product&, int first_panel, int end_panel, int first_block, int end_block);
  // y = the rows' weighted sum, taken in order, + an optional residual. The width is whole groups.
  void (*add_weighted)(const float* const* rows, const float* weights, int count, const float* residual, float* y,
                       int width);

  // Rotates one KV head's queries and key, and writes its key and value to the slot. False if they are out of range.
  bool (*rotate_and_store)(const Attention&, int token, int kv_head, int slot);
  // Codes a float16 page, whose rows are the tokens from 0 on.
  void (*quantize_page)(const Attention&, int kv_head, const uint16_t* halves, uint8_t* page);
  // Scratch: 2 * (queries * heads / kv_heads + kMaxTileRows) * kAttentionStride floats.
  void (*attend)(const Attention&, const AttentionTask&, int kv_head, float* scratch);
  void (*fold_partials)(const Attention&, const Query&, int kv_head);
  // Adds the softmax of these rows' scores, which it overwrites, to `sums`. Both are padded to whole pages.
  void (*add_softmax)(float* scores, int first_row, int end_row, float* sums);

  // Overwrites the padding of `logits`. Scratch: four padded rows.
  void (*sample)(float* logits, int vocab, const Draw&, const Edit*, const Outcome&, float* scratch);
};

}  // namespace kvtide
