#include "paged_attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "require.h"

namespace kvtide {
namespace {

constexpr int kTaskHeads = 96;  // query heads that take turns on a span while it is in the cache
constexpr int kMaxSplitTokens = 16;
constexpr size_t kMaxPartialBytes = 256 << 20;  // sequences beyond it run as prompts do
constexpr int kSpanPages = kSpanRows / kPageRows;

}  // namespace

PagedAttention::PagedAttention(const Kernels& kernels, ThreadPool& threads, const Shape& shape, uint16_t* pool,
                               AttentionSettings settings)
    : kernels_(kernels),
      threads_(threads),
      shape_(shape),
      pool_(pool),
      settings_(std::move(settings)),
      task_queries_(std::max(1, kTaskHeads / (shape.heads / shape.kv_heads))),
      partial_stride_(round_up(shape.head_dim, kGroup) + kLineBytes / sizeof(float)) {
  require(settings_.frequencies.size() * 2 == size_t(shape.head_dim), "RoPE needs a frequency for each channel pair");
}

// A prompt has tokens enough to occupy the threads, so each of its tasks takes some tokens through all their spans.
// A decoding sequence has not: each of its spans is a task, which other sequences with the same pages join.
void PagedAttention::plan(const Step& step) {
  step_ = &step;
  tasks_.clear();
  queries_.clear();
  split_.clear();
  num_partials_ = 0;
  const size_t max_partials = kMaxPartialBytes / (sizeof(float) * shape_.heads * partial_stride_);
  std::vector<SpanRead> reads;
  std::vector<Query> whole;
  const int32_t* table = step.block_tables.data();
  for (size_t sequence = 0, token = 0; sequence < step.row_counts.size(); ++sequence) {
    const int count = step.token_counts[sequence], rows = step.row_counts[sequence];
    const int spans = ceil_div(rows, kSpanRows), pages = ceil_div(rows, kPageRows);
    if (count <= kMaxSplitTokens && spans > 1 && num_partials_ + count * spans <= max_partials) {
      for (int span = 0; span < spans; ++span) {
        const std::span blocks(table + span * kSpanPages, std::min(kSpanPages, pages - span * kSpanPages));
        reads.push_back({span, table, blocks, int(split_.size()), count});
      }
      for (int row = rows - count; row < rows; ++row, num_partials_ += spans) {
        split_.push_back({int(token++), row + 1, int(num_partials_)});
      }
    } else {
      const int each = std::clamp(count * shape_.kv_heads / (2 * threads_.size()), 1, task_queries_);
      for (int row = rows - count; row < rows; ++row) {
        whole.push_back({int(token++), row + 1, -1});
        if (int(whole.size()) < each && row + 1 < rows) continue;
        add_task(whole, table, 0, row / kSpanRows + 1);
        whole.clear();
      }
    }
    table += pages;
  }
  add_span_tasks(reads);
  require(tasks_.size() * shape_.kv_heads <= INT32_MAX, "the step is too large");
  const Query* next = queries_.data();
  for (AttentionTask& task : tasks_) task.queries = std::exchange(next, next + task.num_queries);
  is_drawn_.assign(step.tokens.size(), false);
  for (const Draw& draw : step.draws) is_drawn_[draw.token_index] = true;
  compute_rotations();
}

void PagedAttention::add_task(std::span<const Query> queries, const int32_t* table, int first_span, int end_span) {
  tasks_.push_back({nullptr, int(queries.size()), table, first_span, end_span, table[first_span * kSpanPages]});
  if (tasks_.size() > 1) tasks_.end()[-2].next_block = tasks_.back().next_block;
  queries_.insert(queries_.end(), queries.begin(), queries.end());
}

void PagedAttention::add_span_tasks(std::vector<SpanRead>& reads) {
  const auto is_same = [&](const SpanRead& a, const SpanRead& b) {
    return settings_.share_pages && a.span == b.span && std::ranges::equal(a.blocks, b.blocks);
  };
  if (settings_.share_pages) {
    std::ranges::sort(reads, [](const SpanRead& a, const SpanRead& b) {
      return a.span != b.span ? a.span < b.span : std::ranges::lexicographical_compare(a.blocks, b.blocks);
    });
  }
  std::vector<Query> readers;
  for (size_t at = 0; at < reads.size(); ++at) {
    const SpanRead& read = reads[at];
    const bool is_last = at + 1 == reads.size() || !is_same(read, reads[at + 1]);
    for (int index = 0; index < read.num_queries; ++index) {
      const Query& query = split_[read.first_query + index];
      if (query.end_row > read.span * kSpanRows) readers.push_back(query);
      if (int(readers.size()) < task_queries_ && !(is_last && index + 1 == read.num_queries)) continue;
      add_task(readers, read.table, read.span, read.span + 1);
      readers.clear();
    }
  }
}

void PagedAttention::compute_rotations() {
  const size_t half = settings_.frequencies.size(), tokens = step_->tokens.size();
  rotations_.resize(tokens * 2 * half);
  const auto rotate = [&](int token, int) {
    for (size_t at = 0; at < half; ++at) {
      const float angle = float(step_->positions[token]) * settings_.frequencies[at];
      rotations_[2 * token * half + at] = std::cos(angle) * settings_.rope_factor;
      rotations_[(2 * token + 1) * half + at] = std::sin(angle) * settings_.rope_factor;
    }
  };
  threads_.run(int(tokens), rotate, tokens > 8);
}

void PagedAttention::run(const AttentionLayer& layer, float* qkv, float* mixed, bool only_drawn) {
  const int heads = shape_.heads, kv_heads = shape_.kv_heads, tokens = int(step_->tokens.size());
  const size_t thread_stride = 2 * (task_queries_ * heads / kv_heads + kMaxTileRows) * kAttentionStride;
  const size_t partial_floats = num_partials_ * heads * partial_stride_;
  float* partials = scratch_.reserve<float>(partial_floats + threads_.size() * thread_stride);
  const Attention attention{
      .heads = heads,
      .kv_heads = kv_heads,
      .head_dim = shape_.head_dim,
      .window = layer.window,
      .pages = pool_ + layer.index * shape_.layer_stride(),
      .block_stride = shape_.block_stride(),
      .qkv = qkv,
      .qkv_stride = size_t(round_up((heads + 2 * kv_heads) * shape_.head_dim, kGroup)),
      .query_gain = layer.query_gain,
      .key_gain = layer.key_gain,
      .epsilon = shape_.epsilon,
      .rotations = rotations_.data(),
      .mixed = mixed,
      .mixed_stride = size_t(round_up(heads * shape_.head_dim, kGroup)),
      .partials = partials,
      .partial_stride = partial_stride_,
  };

  // Consecutive tokens write to the same cache lines of a key page, so they stay on one thread.
  const int task_tokens = std::clamp(tokens / (4 * threads_.size()), 1, kPageRows);
  threads_.run(ceil_div(tokens, task_tokens), [&](int task, int) {
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      for (int token = task * task_tokens; token < std::min((task + 1) * task_tokens, tokens); ++token) {
        kernels_.rotate_and_store(attention, token, kv_head, step_->slots[token]);
      }
    }
  });
  const auto is_drawn = [&](const Query& query) { return is_drawn_[query.token]; };
  threads_.run(int(tasks_.size()) * kv_heads, [&](int index, int thread) {
    const AttentionTask& task = tasks_[index / kv_heads];
    if (only_drawn && std::none_of(task.queries, task.queries + task.num_queries, is_drawn)) return;
    kernels_.attend(attention, task, index % kv_heads, partials + partial_floats + thread * thread_stride);
  });
  threads_.run(int(split_.size()) * kv_heads, [&](int index, int) {
    const Query& query = split_[index / kv_heads];
    if (!only_drawn || is_drawn(query)) kernels_.fold_partials(attention, query, index % kv_heads);
  });
}

}  // namespace kvtide
