#include "step.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "require.h"

namespace kvtide {
namespace {

constexpr int kMaxTokens = 1 << 20;  // far above any real use, and low enough that no index overflows

void check_states(const Step& step, int pool_blocks) {
  const auto& [width, blocks, sources, targets] = step.states;
  if (!width) return;
  require(all_below(blocks, pool_blocks), "a state's block is outside the pool");
  require(sources.size() == step.token_counts.size() && targets.size() == step.tokens.size(),
          "states need a source for each sequence and a target for each token");
  const size_t count = blocks.size() / width;
  require(all_below(sources, count, -1) && all_below(targets, count, -1), "there is no such state");
  std::vector<bool> is_written(count);
  for (const int target : targets) {
    if (target < 0) continue;
    require(!is_written[target], "a state is the target of two tokens");
    is_written[target] = true;
  }
}

}  // namespace

void Step::check(int pool_blocks, int embeddings, int vocab) const {
  require(tokens.size() <= kMaxTokens && draws.size() <= kMaxTokens, "the step has too many tokens or draws");
  require(positions.size() == tokens.size(), "each token needs a position");
  require(all_below(tokens, embeddings), "a token is outside the vocabulary");
  require(all_below(token_counts, INT32_MAX, 1), "a sequence needs a token");
  require(std::accumulate(token_counts.begin(), token_counts.end(), size_t(0)) == tokens.size(),
          "the token counts do not add up to the tokens");
  check_states(*this, pool_blocks);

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

  require(all_below(masked_draws, int64_t(draws.size())) &&
              std::ranges::adjacent_find(masked_draws, std::greater_equal()) == masked_draws.end(),
          "masks must name the step's draws, in order");
  require(allowed.size() == masked_draws.size() * ceil_div(vocab, 32), "a mask needs a bit for each token");
}

}  // namespace kvtide
