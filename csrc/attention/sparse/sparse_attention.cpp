#include "attention/sparse/sparse_attention.h"

namespace kvtide {
namespace {

constexpr int kTaskSketches = 128;
constexpr size_t kRoundScores = 1 << 18;  // for each thread: a round ends once it has this many pages x heads

}  // namespace

SparseAttention::SparseAttention(AttentionContext& context, const Shape& shape)
    : context_(context),
      shape_(shape),
      pages_per_block_(int(context.pool.block_bytes / shape.format().bytes)),
      versions_(context.pool.blocks) {}

void SparseAttention::note_copy(int source, int target) {
  versions_.advance(target);
  sketches_.copy(source, target);
}

void SparseAttention::plan(const Step& step, int first_file_block, bool has_layers) {
  versions_.advance(step, pages_per_block_);
  tokens_.clear(), skips_.clear(), candidates_.clear(), stale_.clear();
  std::vector<std::span<const int32_t>> in_file;
  const auto& [budgets, sequences] = step.read_budgets;
  if (has_layers && !budgets.empty()) {
    std::vector<bool> is_drawn(budgets.size());
    for (const Draw& draw : step.draws) is_drawn[draw.token_index] = true;
    const int32_t* next_table = step.rows[0].block_tables.data();
    for (int sequence = 0, token = 0; sequence < int(step.token_counts.size()); ++sequence) {
      const int count = step.token_counts[sequence], rows = step.rows[0].row_counts[sequence];
      const std::span table(next_table, ceil_div(rows, kPageRows));
      next_table += table.size();
      const size_t before = tokens_.size();
      for (int end_row = rows - count + 1; end_row <= rows; ++end_row, ++token) {
        if (!budgets[token]) continue;
        tokens_.push_back(
            {token, end_row, budgets[token] - kCertainPages, table.data(), candidates_.size(), is_drawn[token]});
      }
      skips_.push_back(tokens_.size() - before == size_t(count));
      if (tokens_.size() > before && std::ranges::max(table) >= first_file_block) in_file.push_back(table);
      if (!std::ranges::binary_search(sequences, sequence)) continue;
      for (int page = 1; page < int(table.size()) - kLatestPages; ++page) {
        uint8_t* sketch = sketches_.first_of(table[page]);
        candidates_.push_back(sketch);
        if (!sketches_.is_current(table[page])) stale_.push_back({table[page], sketch});
      }
    }
    std::ranges::sort(stale_);
    stale_.erase(std::ranges::unique(stale_).begin(), stale_.end());
  }
  reads_file_ = !in_file.empty();
  if (reads_file_ && !cache_) cache_.emplace(context_.pool, shape_, first_file_block, versions_, threads_);
  if (cache_) cache_->start(step.spare_blocks, in_file);
}

bool SparseAttention::may_skip(int sequence, int block) const {
  return !skips_.empty() && skips_[sequence] &&
         !std::ranges::binary_search(stale_, block, {}, &std::pair<int, uint8_t*>::first);
}

OverflowReads SparseAttention::finish() {
  for (const auto& [block, sketch] : stale_) sketches_.set_current(block);
  return cache_ ? cache_->finish() : OverflowReads{};
}

void SparseAttention::sketch(const Attention& attention, int layer) {
  const int kv_heads = shape_.kv_heads;
  threads_.run(int(stale_.size()) * kv_heads, [&](int index, int) {
    const auto [block, first] = stale_[index / kv_heads];
    const int kv_head = index % kv_heads;
    const uint16_t* page = attention.pages + block * attention.block_stride + kv_head * shape_.page_stride();
    kernels_.sketch_page(attention, kv_head, page, first + sketches_.offset(layer * kv_heads + kv_head));
  });
}

void SparseAttention::run(const Attention& attention, int layer, bool only_drawn) {
  round_.clear();
  size_t num_scores = 0;
  for (const Token& token : tokens_) {
    if (only_drawn && !token.is_drawn) continue;
    round_.push_back(&token);
    // A partial is about as large as a score for each of its channels, and serves a span.
    num_scores += shape_.split_heads() * (token.stride() + size_t(token.num_chosen) * shape_.head_dim / kSpanPages);
    if (num_scores < kRoundScores * threads_.size()) continue;
    run_round(attention, layer);
    round_.clear(), num_scores = 0;
  }
  if (!round_.empty()) run_round(attention, layer);
}

int32_t SparseAttention::address(PageCache::Page page) const {
  if (reads_file_) page = cache_->find(page);
  return page.block * pages_per_block_ + page.kv_head;
}

void SparseAttention::run_round(const Attention& attention, int layer) {
  const int kv_heads = shape_.kv_heads;
  lay_out(attention);
  if (reads_file_) {
    cache_->open(layer);
    for (const Reader& reader : readers_) {
      for (int at = 0; at < kCertainPages; ++at) {
        const PageCache::Page page{reader.token->certain_block(at), reader.kv_head};
        cache_->want(page, 1), cache_->need(page);
      }
    }
    cache_->request();
  }
  score(layer);
  threads_.run(int(readers_.size()), [&](int index, int) { choose(readers_[index]); });
  if (reads_file_) fetch();
  attend_chosen();
  threads_.run(int(readers_.size()), [&](int index, int) {
    kernels_.fold_partials(heads_[index % kv_heads], readers_[index].chosen, index % kv_heads);
  });
}

// Gives each of the round's tokens and KV heads its memory.
void SparseAttention::lay_out(const Attention& attention) {
  const int kv_heads = shape_.kv_heads, group = shape_.heads / kv_heads;
  const auto spans_of = [&](const Token& token) { return 1 + ceil_div(token.num_chosen, kSpanPages); };
  size_t num_spans = 0, num_candidates = 0;
  for (const Token* token : round_) num_spans += spans_of(*token), num_candidates += token->stride();
  const size_t partial_floats = num_spans * attention.heads * attention.partial_stride;
  const size_t score_floats = 2 * num_candidates * shape_.heads, share_floats = num_candidates * kv_heads;
  thread_stride_ = shape_.task_scratch(1);
  float* partials =
      context_.scratch.reserve<float>(partial_floats + score_floats + share_floats + threads_.size() * thread_stride_);
  float *scores = partials + partial_floats, *shares = scores + score_floats;
  scratch_ = shares + share_floats;

  heads_.assign(kv_heads, attention);
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    Attention& own = heads_[kv_head];
    own.pages -= kv_head * shape_.page_stride();
    own.block_stride = shape_.page_stride();
    own.window = INT32_MAX;
    own.partials = partials;
  }

  pages_.resize(num_spans * kSpanPages * kv_heads);
  int32_t* pages = pages_.data();
  readers_.clear();
  int first_partial = 0;
  for (const Token* token : round_) {
    const Query certain{token->index, token->end_row - token->num_candidates() * kPageRows, first_partial};
    const Query chosen{token->index, kSpanRows + token->num_chosen * kPageRows, first_partial};
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      readers_.push_back({token, kv_head, scores, shares, pages, certain, chosen});
      scores += 2 * group * token->stride(), shares += token->stride(), pages += spans_of(*token) * kSpanPages;
    }
    first_partial += spans_of(*token);
  }
}

// Attends to the pages that are always read, whose true scores the choice needs too, and scores the others' sketches.
void SparseAttention::score(int layer) {
  spans_.clear(), scoring_.clear(), order_.clear();
  for (const Reader& reader : readers_) {
    const Token& token = *reader.token;
    const size_t offset = sketches_.offset(layer * shape_.kv_heads + reader.kv_head);
    for (int first = 0; first < token.num_candidates(); first += kTaskSketches) {
      order_.push_back(int(scoring_.size()));
      scoring_.push_back({token.index, reader.kv_head, &candidates_[token.first_sketch + first], offset,
                          std::min(kTaskSketches, token.num_candidates() - first), reader.scores + first,
                          token.stride()});
    }
    for (int at = 0; at < kCertainPages; ++at) reader.pages[at] = address({token.certain_block(at), reader.kv_head});
    order_.push_back(~int(spans_.size()));
    spans_.push_back({{&reader.certain, 1, reader.pages, 0, 1, 0, kCertainPages}, reader.kv_head});
  }
  for (size_t task = 0; task < scoring_.size(); ++task) scoring_[task].next = &scoring_[(task + 1) % scoring_.size()];
  chain_spans();
  threads_.run(int(order_.size()), [&](int index, int thread) {
    const int task = order_[index];
    task < 0 ? attend(spans_[~task], thread) : kernels_.score_pages(heads_[0], scoring_[task]);
  });
}

// Leaves the chosen blocks in `pages`, in the sequence's order.
void SparseAttention::choose(Reader& reader) {
  const Token& token = *reader.token;
  const int count = token.num_candidates();
  kernels_.sum_shares(heads_[0], reader.certain, reader.kv_head, reader.scores, count, token.stride(), reader.shares);
  const float threshold = reader.threshold = kernels_.nth_greatest(reader.shares, token.stride(), token.num_chosen);
  const auto is_above = [&](float share) { return share > threshold; };
  int ties = token.num_chosen - int(std::count_if(reader.shares, reader.shares + count, is_above));
  int32_t* next = reader.pages + kSpanPages;
  for (int at = 0; at < count; ++at) {
    const float share = reader.shares[at];
    if (share >= threshold && (is_above(share) || ties-- > 0)) *next++ = token.table[1 + at];
  }
}

void SparseAttention::fetch() {
  for (const Reader& reader : readers_) {
    for (const int block : reader.chosen_pages()) cache_->need({block, reader.kv_head});
  }
  cache_->request();
  for (const Reader& reader : readers_) {
    for (int at = 0; at < reader.token->num_candidates(); ++at) {
      const float share = reader.shares[at];
      const float strength = share > 0 ? share / (share + reader.threshold) : 0;
      cache_->want({reader.token->table[1 + at], reader.kv_head}, strength);
    }
  }
  cache_->load();
}

void SparseAttention::attend_chosen() {
  spans_.clear();
  for (const Reader& reader : readers_) {
    for (int32_t& page : reader.chosen_pages()) page = address({page, reader.kv_head});
    const int end = reader.chosen.end_row / kPageRows;
    for (int span = 1; span * kSpanPages < end; ++span) {
      const int first = span * kSpanPages;
      spans_.push_back({{&reader.chosen, 1, reader.pages, span, span + 1, first, std::min(first + kSpanPages, end)},
                        reader.kv_head});
    }
  }
  chain_spans();
  threads_.run(int(spans_.size()), [&](int index, int thread) { attend(spans_[index], thread); });
}

void SparseAttention::attend(const Span& span, int thread) const {
  kernels_.attend(heads_[span.kv_head], span.task, span.kv_head, scratch_ + thread * thread_stride_);
}

void SparseAttention::chain_spans() {
  for (size_t at = 1; at < spans_.size(); ++at) spans_[at - 1].task.next = &spans_[at].task;
}

}  // namespace kvtide
