// Cuts the attention of some sequences into tasks.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "kernels/attention/table.h"
#include "require.h"

namespace kvtide {

// A prompt has tokens enough to occupy the threads, so each of its tasks takes some tokens through all their spans.
// A decoding sequence has not: each of its spans is a task, which other sequences with the same pages join.
class AttentionPlan {
 public:
  struct Limits {
    int task_queries;
    int threads, kv_heads;
    size_t partials;   // sequences beyond it run as prompts do
    bool share_pages;  // whether sequences with the same pages read them together
  };

  explicit AttentionPlan(const Limits& limits) : limits_(limits) {}

  void start(int window) {
    window_ = window;
    tasks_.clear();
    queries_.clear();
    split_.clear();
    reads_.clear();
    num_partials_ = 0;
  }

  // The step's `count` tokens from `token` on are the last of `rows` rows.
  void add(const int32_t* table, int token, int count, int rows) {
    constexpr int kMaxSplitTokens = 16;
    const int spans = ceil_div(rows, kSpanRows), pages = ceil_div(rows, kPageRows);
    const int first = first_span(rows - count + 1);
    if (count <= kMaxSplitTokens && spans - first > 1 && num_partials_ + count * (spans - first) <= limits_.partials) {
      for (int span = first; span < spans; ++span) {
        const std::span blocks(table + span * kSpanPages, std::min(kSpanPages, pages - span * kSpanPages));
        reads_.push_back({span, table, blocks, int(split_.size()), count});
      }
      for (int row = rows - count; row < rows; ++row, num_partials_ += spans - first) {
        split_.push_back({token++, row + 1, int(num_partials_)});
      }
      return;
    }
    const int each = std::clamp(count * limits_.kv_heads / (2 * limits_.threads), 1, limits_.task_queries);
    for (int row = rows - count; row < rows; ++row) {
      gathered_.push_back({token++, row + 1, -1});
      if (int(gathered_.size()) == each || row + 1 == rows) {
        add_task(table, first_span(gathered_[0].end_row), row / kSpanRows + 1);
      }
    }
  }

  void finish() {
    add_span_tasks();
    require(tasks_.size() * limits_.kv_heads <= INT32_MAX / 2, "the step is too large");
    const Query* next = queries_.data();
    for (size_t task = 1; task < tasks_.size(); ++task) tasks_[task - 1].next = &tasks_[task];
    for (AttentionTask& task : tasks_) task.queries = std::exchange(next, next + task.num_queries);
  }

  const std::vector<AttentionTask>& tasks() const { return tasks_; }
  const std::vector<Query>& split() const { return split_; }  // the queries whose spans are separate tasks
  size_t num_partials() const { return num_partials_; }

 private:
  // One span of one sequence, for that sequence's few new tokens.
  struct SpanRead {
    int span;
    const int32_t* table;
    std::span<const int32_t> blocks;
    int first_query, num_queries;  // in `split_`
  };

  int first_row(int end_row) const { return std::max(end_row - window_, 0); }
  int first_span(int end_row) const { return first_row(end_row) / kSpanRows; }

  // Of the queries gathered so far.
  void add_task(const int32_t* table, int first_span, int end_span) {
    if (gathered_.empty()) return;
    const auto [earliest, latest] = std::ranges::minmax(gathered_, {}, &Query::end_row);
    const int first_page = std::max(first_row(earliest.end_row) / kPageRows, first_span * kSpanPages);
    const int end_page = std::min(ceil_div(latest.end_row, kPageRows), end_span * kSpanPages);
    tasks_.push_back({nullptr, int(gathered_.size()), table, first_span, end_span, first_page, end_page});
    queries_.insert(queries_.end(), gathered_.begin(), gathered_.end());
    gathered_.clear();
  }

  void add_span_tasks() {
    const auto is_same = [&](const SpanRead& a, const SpanRead& b) {
      return limits_.share_pages && a.span == b.span && std::ranges::equal(a.blocks, b.blocks);
    };
    if (limits_.share_pages) {
      std::ranges::sort(reads_, [](const SpanRead& a, const SpanRead& b) {
        return a.span != b.span ? a.span < b.span : std::ranges::lexicographical_compare(a.blocks, b.blocks);
      });
    }
    for (size_t at = 0; at < reads_.size(); ++at) {
      const SpanRead& read = reads_[at];
      for (const Query& query : std::span(split_).subspan(read.first_query, read.num_queries)) {
        if (query.end_row > read.span * kSpanRows && first_span(query.end_row) <= read.span) gathered_.push_back(query);
        if (int(gathered_.size()) == limits_.task_queries) add_task(read.table, read.span, read.span + 1);
      }
      if (at + 1 == reads_.size() || !is_same(read, reads_[at + 1])) add_task(read.table, read.span, read.span + 1);
    }
  }

  Limits limits_;
  int window_ = 0;
  std::vector<AttentionTask> tasks_;
  std::vector<Query> queries_;  // the tasks', end to end
  std::vector<Query> split_, gathered_;
  std::vector<SpanRead> reads_;
  size_t num_partials_ = 0;
};

}  // namespace kvtide
