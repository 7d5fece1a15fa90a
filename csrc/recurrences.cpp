#include "recurrences.h"

#include <algorithm>
#include <numeric>

#include "require.h"

namespace kvtide {
namespace {

constexpr int kTaskStrips = 16;  // their channels of a token fill a kilobyte, which is worth prefetching
constexpr int kTasksPerThread = 2;

}  // namespace

Recurrences::Recurrences(const Kernels& kernels, ThreadPool& threads, const Pool& pool)
    : kernels_(kernels),
      threads_(threads),
      pool_(reinterpret_cast<float*>(pool.data)),
      block_floats_(pool.block_bytes / 4) {}

StripPlaces Recurrences::place(std::span<const int32_t> places, int heads, int rows, int channels) {
  require(places.size() == 2 * size_t(heads) * ceil_div(channels, kStripChannels), "each strip needs a place");
  StripPlaces strips;
  for (size_t at = 0; at < places.size(); at += 2) {
    const StripPlace strip = strips.emplace_back(StripPlace{places[at], places[at + 1]});
    require(strip.block >= 0 && strip.block < INT32_MAX && strip.offset >= 0 &&
                strip.offset + size_t(rows) * kStripChannels <= block_floats_,
            "a strip must lie within a block");
  }
  for (const StripPlace strip : strips) state_blocks_ = std::max(state_blocks_, strip.block + 1);
  return strips;
}

void Recurrences::plan(const Step& step) {
  if (state_blocks_ == 0) return;
  require(step.tokens.empty() || step.states.width >= size_t(state_blocks_),
          "the step must name all blocks of the recurrent state");
  step_ = &step;
  first_tokens_.resize(step.token_counts.size());
  std::exclusive_scan(step.token_counts.begin(), step.token_counts.end(), first_tokens_.begin(), size_t(0));
}

template <class Kernel>
void Recurrences::spread(StripTask whole, int heads, int head_strips, int task_strips, size_t scratch_floats,
                         const Kernel& kernel) {
  const int64_t head_tasks = ceil_div(head_strips, task_strips), sequence_tasks = heads * head_tasks;
  const int64_t tasks = sequence_tasks * first_tokens_.size();
  require(tasks <= INT32_MAX, "a step has too many sequences");
  scratch_floats = round_up<size_t>(scratch_floats, kGroup);
  float* scratch = scratch_.reserve<float>(threads_.size() * scratch_floats);
  const States& states = step_->states;
  whole.pool = pool_;
  whole.block_floats = block_floats_;
  whole.blocks = states.blocks.data();
  whole.state_blocks = states.width;
  threads_.run(int(tasks), [&](int index, int thread) {
    const size_t sequence = index / sequence_tasks, first = first_tokens_[sequence];
    const int head = int(index % sequence_tasks / head_tasks), part = int(index % head_tasks);
    StripTask task = whole;
    task.source = states.sources[sequence];
    task.targets = &states.targets[first];
    task.tokens = step_->token_counts[sequence];
    task.first_strip = head * head_strips + part * task_strips;
    task.end_strip = std::min(task.first_strip + task_strips, (head + 1) * head_strips);
    task.x.data += first * task.x.stride;
    task.rates.data += first * task.rates.stride;
    task.y += first * task.y_stride;
    kernel(task, scratch + thread * scratch_floats);
  });
}

void Recurrences::run(const Convolution& convolution, const StripPlaces& places, Rows x, float* y, size_t y_stride) {
  spread({.places = places.data(), .x = x, .y = y, .y_stride = y_stride}, 1, int(places.size()), kTaskStrips,
         size_t(convolution.taps) * kTaskStrips * kStripChannels,
         [&](const StripTask& task, float* scratch) { kernels_.convolve(convolution, task, scratch); });
}

void Recurrences::run(const Scan& scan, const StripPlaces& places, Rows qkv, Rows rates, float* y, size_t y_stride) {
  // A task prepares its head's tokens once for all its strips, so heads are cut only to give every thread work.
  const int head_strips = ceil_div(scan.value_dim, kStripChannels);
  const int head_tasks = ceil_div(kTasksPerThread * threads_.size(), scan.heads);
  const int task_strips = std::min(ceil_div(head_strips, head_tasks), kTaskStrips);
  spread({.places = places.data(), .x = qkv, .rates = rates, .y = y, .y_stride = y_stride}, scan.heads, head_strips,
         task_strips, size_t(scan.key_dim) * (task_strips * kStripChannels + 2 * kScanTokens),
         [&](const StripTask& task, float* scratch) { kernels_.scan(scan, task, scratch); });
}

}  // namespace kvtide
