#include "attention/shape.h"

#include <functional>

namespace kvtide {
namespace {

constexpr int kMaxRows = 1 << 26;  // far above any real use, and low enough that no index overflows

bool are_increasing(std::span<const int32_t> values, int64_t limit) {
  return all_below(values, limit) && std::ranges::adjacent_find(values, std::greater_equal()) == values.end();
}

void check_lists(const PageLists& lists, const Shape& shape, int64_t pool_pages, int num_tokens) {
  const size_t heads = size_t(shape.layers) * shape.kv_heads;
  require(pool_pages * kPageRows <= INT32_MAX, "the pool is too large for page lists");
  require(lists.row_counts.size() == heads && lists.pages.size() % heads == 0,
          "each head needs a page list and a row count");
  for (size_t head = 0; head < heads; ++head) {
    const int rows = lists.row_counts[head];
    require(rows >= num_tokens && rows <= kMaxRows, "each head needs a row for each token");
    const size_t used = ceil_div(rows, kPageRows);
    require(used <= lists.width(), "a page list is too short for its rows");
    require(all_below({lists.of(int(head)), used}, pool_pages), "a page is outside the pool");
  }
  require(lists.num_observers >= 0 && lists.num_observers <= num_tokens, "the observers must be among the new tokens");
  require(!lists.num_observers || lists.attention.size() == lists.pages.size() * kPageRows,
          "the observed attention does not fit");
}

}  // namespace

void Shape::check() const {
  require(layers >= 1 && layers <= 1 << 16, "a group must have layers, and at most 65536");
  require(kv_heads >= 1 && heads >= 1 && heads <= 1024 && heads % kv_heads == 0,
          "the query heads must be a multiple of the KV heads, and at most 1024");
  require(head_dim >= 2 && head_dim <= kMaxHeadDim && head_dim % 2 == 0, "head_dim must be even and at most 512");
  require(!is_latent || kv_heads == 1, "latent attention has one KV head");
  const auto is_code = [](int bits) { return bits == 4 || bits == 8; };
  require((key_bits == 16 && value_bits == 16) || (is_code(key_bits) && is_code(value_bits)),
          "there is no such pool format");
}

void check_rows(const Step& step, size_t group, const Shape& shape, int window, const Pool& pool) {
  const auto& [slots, row_counts, block_tables] = step.rows[group];
  require(slots.size() == step.tokens.size(), "each token needs a slot");
  require(row_counts.size() == step.token_counts.size(), "each sequence needs a token count and a row count");
  require(all_below(block_tables, pool.blocks, kNoBlock), "a block is outside the pool");

  size_t num_tokens = 0, num_blocks = 0;
  auto lists = group == 0 ? step.page_lists.begin() : step.page_lists.end();
  for (size_t sequence = 0; sequence < row_counts.size(); ++sequence) {
    const int count = step.token_counts[sequence], rows = row_counts[sequence];
    if (lists != step.page_lists.end() && size_t(lists->sequence) == sequence) {
      require(rows == 0, "a sequence with page lists must have a row count of 0");
      check_lists(*lists++, shape, shape.pages_in(pool), count);
    } else {
      require(count <= rows && rows <= kMaxRows, "a sequence needs a row for each token");
      require(all_below({&slots[num_tokens], size_t(count)}, int64_t(pool.blocks) * kPageRows),
              "a slot is outside the pool");
      const size_t unread = std::max(rows - count + 1 - window, 0) / kPageRows, used = ceil_div(rows, kPageRows);
      require(num_blocks + used <= block_tables.size(), "the block tables do not match the row counts");
      require(all_below({&block_tables[num_blocks + unread], used - unread}, pool.blocks),
              "a block that attention reads is NO_BLOCK, which is outside the pool");
      num_blocks += used;
    }
    num_tokens += count;
  }
  require(lists == step.page_lists.end(), "page lists must name the step's sequences, in order");
  require(num_blocks == block_tables.size(), "the block tables do not match the row counts");
}

void check_budgets(const Step& step, const Shape& shape, const Pool& pool, int first_file_block) {
  require(are_increasing(step.spare_blocks, first_file_block), "spare blocks must be the pool's own, in order");
  const auto& [budgets, sequences] = step.read_budgets;
  if (budgets.empty()) return;
  require(shape.pages_in(pool) <= INT32_MAX, "the pool is too large for a read budget");
  require(budgets.size() == step.tokens.size(), "each token needs a read budget");
  require(are_increasing(sequences, step.token_counts.size()), "read budgets must name the step's sequences, in order");
  const int32_t *table = step.rows[0].block_tables.data(), *budget = budgets.data();
  for (int sequence = 0; sequence < int(step.token_counts.size()); ++sequence) {
    const int rows = step.rows[0].row_counts[sequence], pages = ceil_div(rows, kPageRows);
    const bool is_named = std::ranges::binary_search(sequences, sequence);
    require(!is_named || (rows && all_below({table, size_t(pages)}, pool.blocks)),
            "a sequence with a read budget needs all its blocks, and no page lists");
    for (int end_row = rows - step.token_counts[sequence] + 1; end_row <= rows; ++end_row, ++budget) {
      require(!*budget || is_named, "a token has a read budget, but its sequence is not named");
      require(!*budget || (*budget > kCertainPages && *budget < ceil_div(end_row, kPageRows)),
              "a read budget must be at least 4 pages, and fewer than its token has");
    }
    table += pages;
  }
}

}  // namespace kvtide
