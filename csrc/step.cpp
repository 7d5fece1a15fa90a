#include "step.h"

#include <algorithm>

#include "require.h"

namespace kvtide {
namespace {

// Far above any real use, and low enough that no index overflows.
constexpr int kMaxTokens = 1 << 20, kMaxRows = 1 << 26;

bool all_below(const std::vector<int32_t>& values, int64_t limit) {
  return std::ranges::all_of(values, [&](int32_t value) { return value >= 0 && value < limit; });
}

}  // namespace

void Shape::check() const {
  require(layers >= 1 && blocks >= 1, "the pool must have layers and blocks");
  require(kv_heads >= 1 && heads >= 1 && heads <= 1024 && heads % kv_heads == 0,
          "the query heads must be a multiple of the KV heads, and at most 1024");
  require(head_dim >= 2 && head_dim <= kMaxHeadDim && head_dim % 2 == 0, "head_dim must be even and at most 256");
}

void Step::check(const Shape& shape, int embeddings, int vocab) const {
  require(tokens.size() <= kMaxTokens && draws.size() <= kMaxTokens, "the step has too many tokens or draws");
  require(positions.size() == tokens.size() && slots.size() == tokens.size(), "each token needs a position and a slot");
  require(row_counts.size() == token_counts.size(), "each sequence needs a token count and a row count");
  require(all_below(tokens, embeddings), "a token is outside the vocabulary");
  require(all_below(slots, int64_t(shape.blocks) * kPageRows), "a slot is outside the pool");
  require(all_below(block_tables, shape.blocks), "a block is outside the pool");

  size_t num_tokens = 0, num_blocks = 0;
  for (size_t sequence = 0; sequence < row_counts.size(); ++sequence) {
    const int count = token_counts[sequence], rows = row_counts[sequence];
    require(count >= 1 && count <= rows && rows <= kMaxRows, "a sequence needs a token, and a row for each token");
    num_tokens += count;
    num_blocks += ceil_div(rows, kPageRows);
  }
  require(num_tokens == tokens.size(), "the token counts do not add up to the tokens");
  require(num_blocks == block_tables.size(), "the block tables do not match the row counts");

  size_t num_edits = 0;
  for (const Draw& draw : draws) {
    require(draw.token_index >= 0 && size_t(draw.token_index) < tokens.size(),
            "a draw's token index is outside the step");
    require(draw.forced < vocab, "a forced token is outside the vocabulary");
    require(draw.num_logprobs <= vocab, "a draw asks for more logprobs than there are tokens");
    require(draw.num_edits >= 0, "a draw has a negative number of edits");
    num_edits += draw.num_edits;
  }
  require(num_edits == edits.size(), "the draws' edit counts do not add up to the edits");
  for (const Edit& edit : edits)
    require(edit.token >= 0 && edit.token < vocab, "an edited token is outside the vocabulary");
}

}  // namespace kvtide
