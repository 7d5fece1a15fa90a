#include "attention/paged_attention.h"

#include <cmath>
#include <numbers>

namespace kvtide {
namespace {

constexpr int kTaskHeads = 96;  // query heads that take turns on a span while it is in the cache
constexpr size_t kMaxPartialBytes = 256 << 20;

const float* or_null(const std::vector<float>& values) { return values.empty() ? nullptr : values.data(); }

}  // namespace

PagedAttention::PagedAttention(AttentionContext& context, const Shape& shape, const Rotations& rotations,
                               GroupSettings settings)
    : context_(context),
      shape_(shape),
      rotations_(rotations),
      settings_(std::move(settings)),
      partial_stride_(round_up(shape.head_dim, kGroup) + kLineBytes / sizeof(float)),
      limits_{.task_queries = std::max(1, kTaskHeads / (shape.heads / shape.kv_heads)),
              .threads = threads_.size(),
              .kv_heads = shape.kv_heads,
              .partials = kMaxPartialBytes / (sizeof(float) * shape.split_heads() * partial_stride_),
              .share_pages = settings_.share_pages},
      no_turn_(shape.head_dim),
      head_plans_(shape.kv_heads, AttentionPlan(limits_)) {
  std::fill_n(no_turn_.begin(), shape.head_dim / 2, 1.0f);
}

void PagedAttention::plan(const Step& step, size_t group) {
  step_ = &step;
  rows_ = &step.rows[group];
  if (group == 0) page_lists_ = step.page_lists;
  tokens_.clear();
  first_tokens_.clear();
  observed_.clear();
  for (const int count : step.token_counts) {
    first_tokens_.push_back(int(tokens_.size()));
    for (int after = count - 1; after >= 0; --after) tokens_.push_back({nullptr, after, false});
  }
  for (const PageLists& lists : page_lists_) {
    const std::span own(&tokens_[first_tokens_[lists.sequence]], step.token_counts[lists.sequence]);
    for (Token& token : own) token.lists = &lists;
    if (lists.num_observers) observed_.push_back(&lists);
  }
  for (const Draw& draw : step.draws) tokens_[draw.token_index].is_drawn = true;
  for (auto& [key, dense] : dense_plans_) dense.is_current = false;
}

void PagedAttention::scale_queries(const QueryScaling& scaling) {
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  const float scale =
      scaling.scale ? kLog2E * *scaling.scale : kLog2E / std::sqrt(float(shape_.parts() * shape_.head_dim));
  query_scales_.assign(tokens_.size(), scale);
  for (size_t token = 0; scaling.beta != 0 && token < tokens_.size(); ++token) {
    query_scales_[token] *= 1 + scaling.beta * std::log1p(float(step_->positions[token] / scaling.period));
  }
}

// As much of an Attention as it takes to turn and code a layer's rows. Null rotations turn nothing.
Attention PagedAttention::describe_coding(int layer, const int32_t* positions, const float* rotations) const {
  Attention attention{};
  attention.head_dim = shape_.head_dim;
  attention.format = shape_.format();
  attention.positions = positions;
  attention.profile = settings_.profile.data() + layer * (settings_.profile.size() / shape_.layers);
  attention.rotations = rotations ? rotations : no_turn_.data();
  attention.rotation_stride = rotations ? shape_.head_dim : 0;
  attention.turns = keys_turn(layer) ? rotations_.rope.turns.data() : no_turn_.data();
  attention.turn_stride = keys_turn(layer) ? shape_.head_dim : 0;
  return attention;
}

void PagedAttention::quantize_block(std::span<const uint16_t> halves, int first_position,
                                    std::span<uint16_t> block) const {
  const size_t half_page = size_t(2 * kPageRows) * shape_.head_dim;
  require(halves.size() == half_page * shape_.layers * shape_.kv_heads && block.size() == shape_.group_stride(),
          "a block has the wrong size");
  require(first_position >= 0 && first_position <= INT32_MAX - kPageRows, "a position is out of range");
  int32_t positions[kPageRows];
  std::vector<float> rotations(size_t(kPageRows) * shape_.head_dim);
  for (int row = 0; row < kPageRows; ++row) {
    positions[row] = first_position + row;
    rotations_.rope.compute(positions[row], &rotations[size_t(row) * shape_.head_dim]);
  }
  for (int head = 0; head < shape_.layers * shape_.kv_heads; ++head) {
    const int layer = head / shape_.kv_heads;
    const Attention attention = describe_coding(layer, positions, keys_turn(layer) ? rotations.data() : nullptr);
    auto* page = reinterpret_cast<uint8_t*>(&block[head * shape_.page_stride()]);
    kernels_.quantize_page(attention, head % shape_.kv_heads, &halves[head * half_page], page);
  }
}

const AttentionPlan& PagedAttention::plan_dense(int window, bool has_budgets) {
  const std::pair key(window, has_budgets);
  auto found = dense_plans_.find(key);
  if (found == dense_plans_.end()) found = dense_plans_.emplace(key, DensePlan{AttentionPlan(limits_)}).first;
  auto& [plan, is_current] = found->second;
  if (is_current) return plan;
  plan.start(window);
  const int32_t* table = rows_->block_tables.data();
  for (size_t sequence = 0; sequence < rows_->row_counts.size(); ++sequence) {
    const int rows = rows_->row_counts[sequence];
    const int end_token = first_tokens_[sequence] + step_->token_counts[sequence];
    // Each run of tokens that read all their pages.
    for (int first = first_tokens_[sequence], end; rows && first < end_token; first = end + 1) {
      end = has_budgets ? first : end_token;
      while (end < end_token && !step_->read_budgets.pages[end]) ++end;
      if (end > first) plan.add(table, first, end - first, rows - (end_token - end));
    }
    table += ceil_div(rows, kPageRows);
  }
  plan.finish();
  is_current = true;
  return plan;
}

// Returns the number of partials. A plan writes only its own heads of each, so the plans can all use the same ones.
size_t PagedAttention::plan_listed(const AttentionLayer& layer) {
  listed_tasks_.clear();
  listed_split_.clear();
  size_t num_partials = 0;
  for (int kv_head = 0; kv_head < shape_.kv_heads && !page_lists_.empty(); ++kv_head) {
    AttentionPlan& plan = head_plans_[kv_head];
    plan.start(layer.window);
    const int head = layer.index * shape_.kv_heads + kv_head;
    for (const PageLists& lists : page_lists_) {
      const int observers = layer.has_keys ? lists.num_observers : 0;
      const int count = step_->token_counts[lists.sequence] - observers;
      if (count) plan.add(lists.of(head), first_tokens_[lists.sequence], count, lists.row_counts[head] - observers);
    }
    plan.finish();
    for (const AttentionTask& task : plan.tasks()) listed_tasks_.push_back({&task, kv_head});
    for (const Query& query : plan.split()) listed_split_.push_back({&query, kv_head});
    num_partials = std::max(num_partials, plan.num_partials());
  }
  return num_partials;
}

Attention PagedAttention::describe(const AttentionLayer& layer, float* qkv, float* mixed) {
  scale_queries(layer.scaling);
  const float* rotations = layer.uses_rope.value_or(keys_turn(layer.index)) ? rotations_.table.data() : nullptr;
  Attention attention = describe_coding(layer.index, step_->positions.data(), rotations);
  attention.heads = shape_.split_heads();
  attention.kv_heads = shape_.kv_heads;
  attention.is_latent = shape_.is_latent;
  attention.has_keys = layer.has_keys;
  attention.value_norm = layer.value_norm;
  attention.may_round = settings_.may_round;
  attention.has_grids = settings_.may_round && !attention.format.is_coded && !shape_.is_latent;
  attention.sinks = or_null(layer.sinks);
  attention.window = layer.window;
  attention.sketch_width = shape_.sketch_width();
  attention.pages = pool_ + layer.index * shape_.layer_stride();
  attention.block_stride = context_.pool.block_bytes / sizeof(uint16_t);
  attention.qkv = qkv;
  attention.qkv_stride = round_up(layer.input_width(shape_), kGroup);
  attention.query_gain = or_null(layer.query_gain);
  attention.key_gain = or_null(layer.key_gain);
  attention.epsilon = context_.epsilon;
  attention.query_scales = query_scales_.data();
  attention.mixed = mixed;
  attention.mixed_stride = round_up(attention.heads * shape_.head_dim, kGroup);
  attention.partial_stride = partial_stride_;
  attention.staged_stride = attention.format.stored_dim + partial_stride_;
  if (attention.format.is_coded && !shape_.is_latent) {
    attention.staged = context_.staged.reserve<float>(tokens_.size() * shape_.heads * attention.staged_stride);
  }
  return attention;
}

// To the kernels, a page list is the block table of a pool whose blocks are single pages.
Attention PagedAttention::listed(Attention attention, int kv_head) const {
  attention.block_stride = shape_.page_stride();
  attention.pages = pool_ - kv_head * shape_.page_stride();
  return attention;
}

void PagedAttention::store(const Attention& dense, int layer) {
  // Consecutive tokens write to the same cache lines of a key page, so they stay on one thread.
  const int tokens = int(tokens_.size()), task_tokens = std::clamp(tokens / (4 * threads_.size()), 1, kPageRows);
  threads_.run(ceil_div(tokens, task_tokens), [&](int task, int) {
    for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
      const int head = layer * shape_.kv_heads + kv_head;
      for (int token = task * task_tokens; token < std::min((task + 1) * task_tokens, tokens); ++token) {
        bool is_in_range;
        if (const PageLists* lists = tokens_[token].lists) {
          const int row = lists->row_counts[head] - 1 - tokens_[token].rows_after;
          const int slot = lists->of(head)[row / kPageRows] * kPageRows + row % kPageRows;
          is_in_range = kernels_.rotate_and_store(listed(dense, kv_head), token, kv_head, slot);
        } else {
          is_in_range = kernels_.rotate_and_store(dense, token, kv_head, rows_->slots[token]);
        }
        if (!is_in_range) tokens_[token].is_in_range = false;
      }
    }
  });
}

bool PagedAttention::is_in_range(int sequence) const {
  const auto own = std::span(tokens_).subspan(first_tokens_[sequence], step_->token_counts[sequence]);
  return std::ranges::all_of(own, &Token::is_in_range);
}

// Does all of the observers' attention. One thread takes those of a head, in order, so the sums do not depend on
// threads or chunks.
void PagedAttention::observe(const Attention& dense, int layer, float* scratch, size_t thread_stride) {
  if (observed_.empty() || !dense.has_keys) return;
  const int kv_heads = shape_.kv_heads, group = shape_.heads / kv_heads, each = std::max(1, kMaxTileRows / group);
  int most_rows = 0;
  for (const PageLists* lists : observed_) {
    most_rows = std::max(most_rows, std::ranges::max(std::span(lists->row_counts).subspan(layer * kv_heads, kv_heads)));
  }
  const size_t stride = round_up(most_rows, kSpanRows) + kGroup, thread_scores = each * group * stride;
  float* scores = context_.observer_scratch.reserve<float>(threads_.size() * thread_scores);
  const int num_heads = int(observed_.size()) * kv_heads;
  const auto start_of = [&](int index) {  // enough of a task to prefetch for it
    const PageLists& lists = *observed_[index / kv_heads];
    const int head = layer * kv_heads + index % kv_heads;
    return AttentionTask{nullptr, 0, lists.of(head), 0, 1, 0, ceil_div(lists.row_counts[head], kPageRows)};
  };
  threads_.run(num_heads, [&](int index, int thread) {
    const AttentionTask next = start_of((index + 1) % num_heads);
    const PageLists& lists = *observed_[index / kv_heads];
    const int kv_head = index % kv_heads, head = layer * kv_heads + kv_head, rows = lists.row_counts[head];
    const int end_token = first_tokens_[lists.sequence] + step_->token_counts[lists.sequence];
    const auto first_row = [&](const Query& query) { return std::max(query.end_row - dense.window, 0); };
    Attention attention = listed(dense, kv_head);
    attention.scores = scores + thread * thread_scores;
    attention.score_stride = stride;
    float* sums = &lists.attention[head * lists.width() * kPageRows];
    for (int left = lists.num_observers; left > 0; left -= each) {
      Query queries[kMaxTileRows];
      const int count = std::min(each, left);
      for (int at = 0; at < count; ++at) queries[at] = {end_token - left + at, rows - left + at + 1, -1};
      const int first_span = first_row(queries[0]) / kSpanRows, end_span = ceil_div(rows - left + count, kSpanRows);
      const AttentionTask task{queries,
                               count,
                               lists.of(head),
                               first_span,
                               end_span,
                               first_row(queries[0]) / kPageRows,
                               ceil_div(rows - left + count, kPageRows),
                               left == count ? &next : nullptr};
      kernels_.attend(attention, task, kv_head, scratch + thread * thread_stride);
      for (int at = 0; at < count * group; ++at) {
        const Query& query = queries[at / group];
        const float sink = dense.sinks ? dense.sinks[kv_head * group + at % group] : -INFINITY;
        kernels_.add_softmax(attention.scores + at * stride, first_row(query), query.end_row, sink, sums);
      }
    }
  });
}

Attention PagedAttention::run(const AttentionLayer& layer, float* qkv, float* mixed, bool only_drawn,
                              bool has_budgets) {
  const int kv_heads = shape_.kv_heads;
  const AttentionPlan& plan = plan_dense(layer.window, has_budgets);
  const size_t partial_floats = size_t(shape_.split_heads()) * partial_stride_;
  const size_t num_partials = plan.num_partials() + plan_listed(layer);
  const size_t thread_stride = shape_.task_scratch(limits_.task_queries);
  Attention dense = describe(layer, qkv, mixed), paged = dense;
  dense.partials = context_.scratch.reserve<float>(num_partials * partial_floats + threads_.size() * thread_stride);
  paged.partials = dense.partials + plan.num_partials() * partial_floats;
  float* scratch = dense.partials + num_partials * partial_floats;

  store(dense, layer.index);
  observe(dense, layer.index, scratch, thread_stride);

  const auto is_needed = [&](const Query& query) { return !only_drawn || tokens_[query.token].is_drawn; };
  const auto attend = [&](const Attention& attention, const AttentionTask& task, int kv_head, int thread) {
    if (std::none_of(task.queries, task.queries + task.num_queries, is_needed)) return;
    kernels_.attend(attention, task, kv_head, scratch + thread * thread_stride);
  };
  const int dense_tasks = int(plan.tasks().size()) * kv_heads;
  threads_.run(dense_tasks + int(listed_tasks_.size()), [&](int index, int thread) {
    if (index < dense_tasks) return attend(dense, plan.tasks()[index / kv_heads], index % kv_heads, thread);
    const auto [task, kv_head] = listed_tasks_[index - dense_tasks];
    attend(listed(paged, kv_head), *task, kv_head, thread);
  });

  const auto fold = [&](const Attention& attention, const Query& query, int kv_head) {
    if (is_needed(query)) kernels_.fold_partials(attention, query, kv_head);
  };
  const int dense_folds = int(plan.split().size()) * kv_heads;
  threads_.run(dense_folds + int(listed_split_.size()), [&](int index, int) {
    if (index < dense_folds) return fold(dense, plan.split()[index / kv_heads], index % kv_heads);
    const auto [query, kv_head] = listed_split_[index - dense_folds];
    fold(paged, *query, kv_head);
  });
  return dense;
}

}  // namespace kvtide
