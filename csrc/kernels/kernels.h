// What the kernels are handed, and the table of them that each instruction set fills in.
// Only plain data here: a function would be compiled once for each instruction set, and the linker would pick any.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvtide {

constexpr int kGroup = 32;  // inputs that share a scale; rows of activations are padded with zeros to a multiple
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

constexpr int kMaxTileRows = 12;

struct AttentionKernels;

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

  const AttentionKernels* attention;

  // Overwrites the padding of `logits`. Scratch: four padded rows.
  void (*sample)(float* logits, int vocab, const Draw&, const Edit*, const Outcome&, float* scratch);
};

}  // namespace kvtide
