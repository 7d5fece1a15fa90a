#include "attention/layers.h"

#include <array>

#include "attention/fetcher.h"
#include "attention/move_plan.h"

namespace kvtide {

AttentionLayers::AttentionLayers(const Kernels& kernels, ThreadPool& threads, const Pool& pool, float epsilon)
    : context_{*kernels.attention, threads, pool, epsilon}, usable_(pool), first_file_block_(pool.blocks) {
  require(pool.blocks >= 1, "the pool must have blocks");
  require(reinterpret_cast<uintptr_t>(pool.data) % sizeof(float) == 0 && pool.block_bytes % sizeof(float) == 0,
          "the pool is misaligned");
}

AttentionLayers::~AttentionLayers() {
  // Its thread does not exist in the child of a fork, and cannot be joined.
  if (context_.threads.is_forked()) std::ignore = fetcher_.release();
}

int AttentionLayers::add_group(const Shape& shape, Rope rope, GroupSettings settings) {
  shape.check();
  const size_t block_bytes = context_.pool.block_bytes;
  require(shape.group_stride() * sizeof(uint16_t) <= block_bytes,
          "the pool's blocks are too small for the group's pages");
  require(!groups_.empty() || block_bytes % shape.format().bytes == 0,
          "the pool's blocks must hold whole pages of the first group");
  require(rope.frequencies.size() * 2 == size_t(shape.head_dim), "RoPE needs a frequency for each channel pair");
  require(settings.uses_rope.empty() || settings.uses_rope.size() == size_t(shape.layers),
          "uses_rope needs an entry for each layer");
  const size_t profile_size = size_t(shape.layers) * shape.kv_heads * kProfileRows * shape.format().stored_dim;
  require(!shape.format().is_coded ||
              (settings.profile.size() == profile_size && rope.turns.size() == size_t(kAnchors) * shape.head_dim),
          "the profile does not fit the pool");
  const auto same = std::ranges::find(rotations_, rope, &Rotations::rope);
  const Rotations& rotations = same != rotations_.end() ? *same : rotations_.emplace_back(Rotations{std::move(rope)});
  groups_.emplace_back(context_, shape, rotations, std::move(settings));
  windows_.emplace_back(shape.layers, 1);
  if (!sparse_) sparse_.emplace(context_, shape);
  return int(groups_.size()) - 1;
}

int AttentionLayers::add_layer(AttentionLayer layer, int width) {
  const Shape& own = shape(layer.group);
  require(layer.index >= 0 && layer.index < own.layers, "the pool has no such layer");
  require(width == layer.input_width(own), layer.has_keys ? "attention needs queries, keys and values for every token"
                                                          : "attention to another layer's keys needs only queries");
  require(layer.window >= 1, "a window must have a row");
  for (const auto* gain : {&layer.query_gain, &layer.key_gain}) {
    require(gain->empty() || gain->size() == size_t(own.head_dim), "a head's gain has the wrong size");
  }
  require(!own.is_latent || (layer.query_gain.empty() && layer.key_gain.empty() && !layer.value_norm),
          "latent attention normalizes no heads");
  require(layer.sinks.empty() || layer.sinks.size() == size_t(own.heads), "each head needs a sink");
  require(std::ranges::none_of(layer.sinks, [](float sink) { return std::isnan(sink); }), "a sink must be a number");
  require(std::isfinite(layer.scaling.scale.value_or(1)), "a scale must be finite");
  require(std::isfinite(layer.scaling.beta) && layer.scaling.period >= 1,
          "position scaling needs a finite beta and a period");
  const auto stores_them = [&](const AttentionLayer& other) {
    return other.group == layer.group && other.index == layer.index;
  };
  require(layer.has_keys || std::ranges::any_of(layers_, stores_them), "no earlier layer stores these keys");
  int& widest = windows_[layer.group][layer.index];
  widest = std::max(widest, layer.window);
  layers_.push_back(std::move(layer));
  return int(layers_.size()) - 1;
}

int AttentionLayers::output_width(int layer) const {
  const Shape& own = shape(layers_[layer].group);
  return own.split_heads() * own.head_dim;
}

const Shape& AttentionLayers::shape(int group) const {
  require(size_t(group) < groups_.size(), "there is no such group");
  return groups_[group].shape();
}

void AttentionLayers::set_overflow(int first_block, int end_block) {
  const size_t layer_bytes = shape(0).layer_stride() * sizeof(uint16_t);
  require(first_block >= 0 && first_block <= end_block && end_block <= context_.pool.blocks,
          "the overflow must lie within the pool");
  usable_.blocks = end_block;
  if (fetcher_) return;
  first_file_block_ = first_block;
  fetcher_ = std::make_unique<Fetcher>(context_.pool, layer_bytes, first_block, windows_[0]);
}

void AttentionLayers::plan(const Step& step) {
  require(groups_.empty() || step.rows.size() == groups_.size(), "the step needs rows for each group");
  for (size_t group = 0; group < groups_.size(); ++group) {
    check_rows(step, group, groups_[group].shape(), std::ranges::max(windows_[group]), usable_);
  }
  if (sparse_) check_budgets(step, shape(0), usable_, first_file_block_);
  step_ = &step;
  if (sparse_) sparse_->plan(step, first_file_block_, attends_to_all(std::ranges::max(windows_[0])));
  if (fetcher_) {
    int widest = 0;  // of the layers that skip nothing
    for (const int window : windows_[0]) widest = attends_to_all(window) ? widest : std::max(widest, window);
    fetcher_->start(
        step, [&](int sequence, int block, int age) { return age < widest || !sparse_->may_skip(sequence, block); });
  }
  for (Rotations& rotations : rotations_) rotations.compute(step.positions, context_.threads);
  for (size_t group = 0; group < groups_.size(); ++group) groups_[group].plan(step, group);
}

void AttentionLayers::run(int number, float* qkv, float* mixed, bool only_drawn) {
  const AttentionLayer& layer = layers_[number];
  if (fetcher_ && layer.group == 0 && layer.has_keys) fetcher_->reach(layer.index);
  const bool is_budgeted = layer.group == 0 && !step_->read_budgets.pages.empty();
  const bool skips = is_budgeted && attends_to_all(layer.window);
  const Attention attention = groups_[layer.group].run(layer, qkv, mixed, only_drawn, skips);
  if (is_budgeted && layer.has_keys && attends_to_all(windows_[0][layer.index]))
    sparse_->sketch(attention, layer.index);
  if (skips) sparse_->run(attention, layer.index, only_drawn);
}

OverflowReads AttentionLayers::finish() { return sparse_ ? sparse_->finish() : OverflowReads{}; }

void AttentionLayers::note_write(int block) {
  require(sparse_ && block >= 0 && block < context_.pool.blocks, "a block is outside the pool");
  sparse_->note_write(block);
}

void AttentionLayers::note_copy(int source, int target) {
  require(sparse_ && all_below(std::array{source, target}, context_.pool.blocks), "a block is outside the pool");
  sparse_->note_copy(source, target);
}

std::vector<int32_t> AttentionLayers::out_of_range() const {
  std::vector<int32_t> sequences;
  for (int sequence = 0; sequence < int(step_->token_counts.size()); ++sequence) {
    const auto is_in_range = [&](const PagedAttention& group) { return group.is_in_range(sequence); };
    if (!std::ranges::all_of(groups_, is_in_range)) sequences.push_back(sequence);
  }
  return sequences;
}

void AttentionLayers::move_rows(std::span<const int64_t> sources, std::span<const int64_t> targets) {
  const int64_t pages = shape(0).pages_in(usable_);
  const auto is_inside = [&](int64_t row) { return row >= 0 && row / kPageRows < pages; };
  require(sources.size() == targets.size(), "each row to move needs a target");
  require(std::ranges::all_of(sources, is_inside) && std::ranges::all_of(targets, is_inside),
          "a row is outside the pool");
  for (const int64_t row : targets) sparse_->note_write(int(row / kPageRows / sparse_->pages_per_block()));
  const PageFormat format = shape(0).format();
  const auto page = [&](int64_t row) { return usable_.data + row / kPageRows * format.bytes; };
  for (const std::vector<MoveRange>& round : plan_moves(sources, targets)) {
    context_.threads.run(int(round.size()), [&](int index, int) {
      const PageFormat own = format;  // a copy that no store of bytes can alias
      for (size_t move = round[index].first; move < round[index].end; ++move) {
        const int64_t from = sources[move], to = targets[move];
        move_row(own, page(from), int(from % kPageRows), page(to), int(to % kPageRows));
      }
    });
  }
}

void AttentionLayers::quantize_block(int group, std::span<const uint16_t> halves, int first_position,
                                     std::span<uint16_t> block) const {
  require(shape(group).format().is_coded, "the pool is not quantized");
  groups_[group].quantize_block(halves, first_position, block);
}

}  // namespace kvtide
