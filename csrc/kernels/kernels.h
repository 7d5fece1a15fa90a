// What the kernels are handed, and the table of them that each instruction set fills in.
// Only plain data here: a function would be compiled once for each instruction set, and the linker would pick any.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvtide {

constexpr int kGroup = 32;  // inputs that share a scale; rows of activations are padded with zeros to a multiple
constexpr int kLineBytes = 64;

enum class Format { kBfloat16, kFloat16, kFloat32, kInt8, kInt4, kW8a8, kCodes, kParts };

constexpr int kStretch = 256;  // inputs whose scales are stored together
constexpr int kMinScaleGroup = 16;

enum class Levels { kInteger, kIq4, kE2m1, kE4m3 };
enum class ScaleType { kBfloat16, kFloat16, kFloat32, kE8m0 };
constexpr int kScaleBytes[] = {2, 2, 4, 1};

// As in codes.py. The group is a power of two up to a stretch. A span is a stretch if there are factors, else a group.
struct Scheme {
  int bits, group;
  Levels levels;
  ScaleType scale_type;
  int zero;
  bool has_zeros, has_factors, has_offsets;
  bool pairs_factors;  // a factor and an offset factor are below 16, and share a byte
};

// The arrays of Codes in codes.py, or null.
struct Codes {
  const uint8_t *codes, *scales, *factors, *offsets, *offset_factors, *zeros;
};

// Weights in panels of two vectors' worth of outputs, each panel contiguous along the inputs.
// A gated matrix has gates in each panel's first vector, and their up projections in the second.
// One without panels is a table, whose data are still the checkpoint's. One of parts has no data of its own.
struct Matrix {
  Format format;
  bool gated;
  int inputs, outputs;
  int groups, panels;
  size_t panel_bytes;
  uint8_t* data;
  const float* smoothing;  // quantized formats: multiplies the inputs and divides the weights; padded with ones
  Scheme scheme;           // of kCodes
  const int32_t* order;    // of kCodes, and optional: the input that each column of the codes multiplies
  const int* parts;        // of kParts: the numbers of plain matrices, which have its rows one after another
  int num_parts;
};

// A matrix as the checkpoint has it: [outputs, inputs], all gates before all up projections.
struct Source {
  Format format;
  const void* data;
};

// Activations. A row is padded with zeros to whole groups.
struct Rows {
  const float* data = nullptr;
  size_t stride = 0;
};

enum class Squash { kIdentity, kSigmoid, kSilu, kGelu };

// Those of layers.py, and the cap on logits.
struct Activation {
  enum Kind : int { kNone, kSwiglu, kGeglu, kClampedSwiglu, kRelu2, kCap };
  Kind kind = kNone;
  float alpha = 0, limit = 0;
};

// y = residual + activation(scale * (matrix(norm(x)) + bias)).
struct Product {
  Matrix matrix;
  Rows x = {};
  const float* gain = nullptr;  // if set, x is RMS-normalized first
  float epsilon = 0;
  const float* bias = nullptr;  // optional; padded as y is, and twice over if gated
  float scale = 1;
  Activation activation = {};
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

constexpr int kStripChannels = 16;  // STRIP_CHANNELS
constexpr int kMaxTaps = 64;
constexpr int kScanTokens = 64;  // whose queries and keys are staged together

// As in StateLayout.places.
struct StripPlace {
  int32_t block, offset;
};

// Consecutive strips of one head, for one sequence's tokens.
struct StripTask {
  const StripPlace* places;
  Rows x, rates = {};  // from the sequence's first token on, as is y
  float* y;
  size_t y_stride;
  int first_strip = 0, end_strip = 0, tokens = 0;
  // As in States.
  int source = -1;
  const int32_t *targets = nullptr, *blocks = nullptr;
  size_t state_blocks = 0;
  float* pool = nullptr;
  size_t block_floats = 0;
};

// These two are as in operands.py.
struct Convolution {
  int taps;
  const float* weights;
  size_t weight_stride;
  const float* bias;  // optional
  Squash squash;
};

struct Scan {
  bool is_delta;
  int key_heads, key_dim, heads, value_dim;
  float min_step, max_step;
  const float *decay = nullptr, *step_bias = nullptr, *skip = nullptr;  // the last is optional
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
  Tiling (*tiling)(const Matrix&);
  // Scratch: groups * (kGroup + 1) floats.
  void (*pack_panel)(const Matrix&, const Source&, int panel, float* scratch);
  void (*pack_codes)(const Matrix&, const Codes&, int panel);
  // Writes one output's weights. It may overwrite the row's padding.
  void (*unpack_row)(const Matrix&, int output, float* target);
  void (*stage_row)(const Product&, int row);
  // Stages a copy of a row that was staged in a block of its own.
  void (*copy_staged)(const Product&, int row, const uint8_t* source);
  void (*multiply)(const Product&, int first_panel, int end_panel, int first_block, int end_block);
  // Writes a row of a product whose sums are known. They are laid out as the bias is.
  void (*finish_row)(const Product&, int row, const float* sums);
  // y = the rows' weighted sum, taken in order, + an optional residual. The width is whole groups.
  void (*add_weighted)(const float* const* rows, const float* weights, int count, const float* residual, float* y,
                       int width);

  // RMS-normalizes each run of this many channels.
  void (*norm_row)(const float* x, const float* gain, int run, float epsilon, float* y, int width);
  void (*add_row)(const float* x, const float* other, float scale, float* y, int width);
  void (*gate_row)(const float* x, const float* by, bool by_one, Squash, float* y, int width);

  // Scratch: taps rows of the task's strips.
  void (*convolve)(const Convolution&, const StripTask&, float* scratch);
  // Scratch: the task's strips, then a query and a key for each of kScanTokens.
  void (*scan)(const Scan&, const StripTask&, float* scratch);

  const AttentionKernels* attention;

  // Overwrites the padding of `logits`. Scratch: four padded rows.
  void (*sample)(float* logits, int vocab, const Draw&, const Edit*, const Outcome&, float* scratch);
};

}  // namespace kvtide
