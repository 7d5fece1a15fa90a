// Prints what the kernels achieve beside what this machine can do. Run it with `make bench-kernels`.
// usage: kernels [THREADS [HIDDEN INTERMEDIATE HEADS KV_HEADS HEAD_DIM [LATENT]]]
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "attention/layers.h"
#include "experts.h"
#include "kernels/attention/table.cpp"
#include "kernels/table.cpp"
#include "matrices.h"

namespace kvtide::KVTIDE_ISA {
namespace {

constexpr size_t kWorkingBytes = 256 << 20;  // more than any cache, as a model is

template <class Work>
double best_seconds(const Work& work) {
  double best = 1e9, spent = 0;
  for (int trial = 0; trial < 3 || spent < 0.25; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    best = std::min(best, seconds);
    spent += seconds;
  }
  return best;
}

template <class Value>
void keep(const Value& value) {
  asm volatile("" : : "r"(&value) : "memory");
}

struct Ceilings {
  double bytes, float_operations, integer_operations;  // a second

  explicit Ceilings(ThreadPool& threads) {
    constexpr int kTasks = 256, kTurns = 20000;
    Buffer buffer;
    uint8_t* data = buffer.reserve<uint8_t>(kWorkingBytes);
    std::fill_n(data, kWorkingBytes, 1);
    const auto rate = [&](double each, const auto& task) {
      return each * kTasks / best_seconds([&] { threads.run(kTasks, [&](int index, int) { task(index); }); });
    };
    bytes = rate(kWorkingBytes / kTasks, [&](int task) {
      Words total{};
      for (size_t at = kWorkingBytes / kTasks * task; at < kWorkingBytes / kTasks * (task + 1); at += kLineBytes) {
        prefetch_far(data + at + kFarAhead);
        prefetch_near(data + at + kNearAhead);
        total += load<Words>(data + at);
      }
      keep(Words(total));
    });
    // Some processors fetch more from several streams, with no prefetches.
    bytes = std::max(bytes, rate(kWorkingBytes / kTasks, [&](int task) {
                       constexpr size_t kLength = kWorkingBytes / kTasks / kStreams;
                       Words total{};
                       for (size_t at = task * kStreams * kLength, end = at + kLength; at < end; at += kLineBytes) {
                         KVTIDE_UNROLL
                         for (int stream = 0; stream < kStreams; ++stream)
                           total += load<Words>(data + at + stream * kLength);
                       }
                       keep(Words(total));
                     }));
    float_operations = rate(2.0 * kTurns * kTileRows * kPanelWidth, [&](int) {
      Pair sums[kTileRows] = {};
      const Pair pair = load<Pair>(data);
      const float scalars[2 * kTileRows] = {};
      keep(scalars);
      for (int turn = 0; turn < kTurns; ++turn) add_outer_product<1>(sums, scalars + turn % 4, pair);
      KVTIDE_UNROLL
      for (const Pair& sum : sums) keep(sum.first + sum.second);
    });
    integer_operations = rate(2.0 * kTurns * 5 * kPanelWidth * 4, [&](int) {
      Dot::Sum sums[5][2] = {};
      const Dot::Weights weights[2] = {Dot::weights(load<Bytes>(data)), Dot::weights(load<Bytes>(data + 64))};
      for (int turn = 0; turn < kTurns; ++turn) {
        KVTIDE_UNROLL
        for (int at = 0; at < 5; ++at) {
          Dot::add(sums[at], weights, reinterpret_cast<const int8_t*>(data) + turn % 4 * 64, at);
        }
      }
      KVTIDE_UNROLL
      for (const auto& sum : sums) keep(sum[0] + sum[1]);
    });
  }
};

struct Timing {
  char name[64];
  double bytes, operations;  // a second
  bool is_integer;
};

struct Kind {
  const char* name;
  Format format;
  Scheme scheme = {};
};

constexpr Kind kKinds[] = {
    {"bf16", Format::kBfloat16},
    {"int8", Format::kInt8},
    {"w8a8", Format::kW8a8},
    {"int4", Format::kInt4},
    {"Q8_0", Format::kCodes, {8, 32, Levels::kInteger, ScaleType::kFloat16, 128}},
    {"Q6_K", Format::kCodes, {6, 16, Levels::kInteger, ScaleType::kFloat16, 32, false, true}},
    {"Q5_0", Format::kCodes, {5, 32, Levels::kInteger, ScaleType::kFloat16, 16}},
    {"Q4_0", Format::kCodes, {4, 32, Levels::kInteger, ScaleType::kFloat16, 8}},
    {"Q4_K", Format::kCodes, {4, 32, Levels::kInteger, ScaleType::kFloat16, 0, false, true, true}},
    {"IQ4_XS", Format::kCodes, {4, 32, Levels::kIq4, ScaleType::kFloat16, 0, false, true}},
    {"MXFP4", Format::kCodes, {4, 32, Levels::kE2m1, ScaleType::kE8m0}},
    {"Q2_K", Format::kCodes, {2, 16, Levels::kInteger, ScaleType::kFloat16, 0, false, true, true, true}},
    {"AWQ", Format::kCodes, {4, 128, Levels::kInteger, ScaleType::kFloat16, 0, true}},
    {"FP8", Format::kCodes, {8, 128, Levels::kE4m3, ScaleType::kFloat32}},
};

bool is_integer(const Kind& kind) { return kind.format != Format::kBfloat16 && kind.scheme.levels != Levels::kE4m3; }

// Packs the same random weights again and again, each time into memory of their own.
struct RandomMatrices : Matrices {
  std::vector<uint16_t> weights;
  Arena codes;

  RandomMatrices(ThreadPool& threads, size_t count) : Matrices(kernels, threads), weights(count) {
    std::mt19937 random;
    for (uint16_t& bits : weights) bits = 0x3c00 | (random() & 0x807f);
  }

  Matrix add(int rows, int inputs, bool gated, const Kind& kind) {
    const auto [name, format, scheme] = kind;
    if (format == Format::kCodes) {
      const Matrix shape = describe_codes(kernels, scheme, rows, inputs, gated);
      const size_t size = shape.panels * shape.panel_bytes;
      const std::span data(codes.allocate(size), size);
      std::ranges::fill(data, 0x2c);  // a normal number in every type of scale
      const int number = add_codes(scheme, rows, inputs, gated, {});
      place(number, data);
      return at(number);
    }
    const std::vector<float> ones(format == Format::kBfloat16 ? 0 : inputs, 1);
    return at(pack({Format::kBfloat16, weights.data()}, rows, inputs, gated, format, ones));
  }
};

// A stack of gated MLPs, with the staging of their inputs.
void time_products(ThreadPool& threads, std::vector<Timing>& timings, int hidden, int inner, const Kind& kind) {
  constexpr int kMaxRows = 256;
  std::mt19937 random;
  RandomMatrices matrices(threads, size_t(2) * hidden * inner);
  int layers = 0;
  for (; matrices.bytes() < kWorkingBytes / 2; ++layers) {
    matrices.add(2 * inner, hidden, true, kind);
    matrices.add(hidden, inner, false, kind);
  }
  Buffer buffer;
  const size_t slot = size_t(kMaxRows) * (std::max(hidden, inner) + kGroup);
  float* x = buffer.reserve<float>(3 * slot);
  std::generate_n(x, slot, [&] { return float(random() % 200) / 100 - 1; });
  for (int rows : {1, 2, 3, 4, 7, 8, 16, 64, kMaxRows}) {
    const double seconds = best_seconds([&] {
      for (int number = 0; number < 2 * layers; ++number) {
        Product product{};
        product.matrix = matrices.at(number);
        product.x = {x + number % 2 * slot, size_t(product.matrix.groups) * kGroup};
        if (product.matrix.gated) product.activation = {Activation::kSwiglu};
        product.y = x + (number % 2 + 1) * slot;
        product.y_stride = (product.matrix.outputs + kGroup - 1) / kGroup * kGroup;
        product.rows = rows;
        matrices.multiply(product);
      }
    });
    const double operations = 6.0 * layers * hidden * inner * rows;
    timings.push_back({"", matrices.bytes() / seconds, operations / seconds, is_integer(kind)});
    std::snprintf(timings.back().name, sizeof(Timing::name), "%s x %d rows", kind.name, rows);
  }
}

// Layers of granite-3.1-1b-a400m's experts, with their routing. Only the chosen experts' bytes count.
void time_experts(ThreadPool& threads, std::vector<Timing>& timings, const Kind& kind) {
  constexpr int kHidden = 1024, kInner = 512, kExperts = 32, kTopK = 8, kLayers = 8, kMaxRows = 256;
  RandomMatrices matrices(threads, 2 * kHidden * kInner);
  std::vector<ExpertLayer> layers(kLayers);
  for (ExpertLayer& layer : layers) {
    layer = {
        {.matrix = matrices.add(kExperts, kHidden, false, kKinds[0]), .y_stride = kExperts}, {}, {}, {kTopK, true}, 1};
    for (int expert = 0; expert < kExperts; ++expert) {
      layer.gate_ups.push_back(
          {.matrix = matrices.add(2 * kInner, kHidden, true, kind), .activation = {Activation::kSwiglu}});
      layer.downs.push_back({.matrix = matrices.add(kHidden, kInner, false, kind)});
    }
  }
  Buffer buffer;
  float *x = buffer.reserve<float>(2 * kMaxRows * kHidden), *y = x + kMaxRows * kHidden;
  std::mt19937 random;
  std::generate(x, y, [&] { return float(random() % 200) / 100 - 1; });
  Experts experts(kernels, threads, matrices);
  for (int rows : {1, 4, 16, 64, kMaxRows}) {
    size_t chosen = 0;
    const double seconds = best_seconds([&] {
      chosen = 0;
      for (const ExpertLayer& layer : layers) {
        experts.run(layer, {x, kHidden}, {x, kHidden}, x, y, rows);
        chosen += experts.num_chosen();
      }
    });
    const double bytes = double(matrices.bytes()) * chosen / (kLayers * kExperts);
    const double operations = 6.0 * kLayers * kTopK * kHidden * kInner * rows;
    timings.push_back({"", bytes / seconds, operations / seconds, is_integer(kind)});
    std::snprintf(timings.back().name, sizeof(Timing::name), "%s experts x %d rows", kind.name, rows);
  }
}

// Each sequence has 2,048 rows in shuffled blocks.
void time_attention(ThreadPool& threads, std::vector<Timing>& timings, Shape shape, int sequences, int tokens,
                    bool shared, bool may_round = false) {
  constexpr int kRows = 2048, kBlocks = kRows / kPageRows;
  const int blocks = sequences * kBlocks;
  shape.layers = std::clamp<int>(kWorkingBytes / (blocks * shape.layer_stride() * 2), 1, 32);
  Buffer pool_memory, activations;
  uint16_t* pool = pool_memory.reserve<uint16_t>(blocks * shape.group_stride());
  std::fill_n(pool, blocks * shape.group_stride(), 0x3800);
  Step step;
  GroupRows& rows = step.rows.emplace_back();
  rows.block_tables.resize(blocks);
  std::iota(rows.block_tables.begin(), rows.block_tables.end(), 0);
  std::ranges::shuffle(rows.block_tables, std::mt19937());
  for (int sequence = 0; sequence < sequences; ++sequence) {
    int32_t* table = &rows.block_tables[sequence * kBlocks];
    if (shared && sequence) std::copy_n(rows.block_tables.data(), kBlocks - 1, table);
    step.token_counts.push_back(tokens);
    rows.row_counts.push_back(kRows);
    for (int row = kRows - tokens; row < kRows; ++row) {
      rows.slots.push_back(table[row / kPageRows] * kPageRows + row % kPageRows);
    }
  }
  step.tokens = rows.slots;
  step.positions.assign(rows.slots.size(), 0x380 * kAnchorTokens);  // the anchor that the pool is filled with
  AttentionLayers attention(kernels, threads, {reinterpret_cast<uint8_t*>(pool), blocks, 2 * shape.group_stride()}, 0);
  const Rope rope{std::vector<float>(shape.head_dim / 2), 1, INT32_MAX, std::vector<float>(kAnchors * shape.head_dim)};
  const size_t profile_size = shape.layers * shape.kv_heads * kProfileRows * shape.format().stored_dim;
  attention.add_group(shape, rope, {true, std::vector<float>(profile_size, 1), {}, may_round});
  for (AttentionLayer layer{0, 0, kRows}; layer.index < shape.layers; ++layer.index) {
    attention.add_layer(layer, layer.input_width(shape));
  }
  const size_t slot = step.tokens.size() * (4 * shape.heads * shape.head_dim + kGroup);
  float* qkv = activations.reserve<float>(2 * slot);
  const double seconds = best_seconds([&] {
    attention.plan(step);
    for (int layer = 0; layer < shape.layers; ++layer) attention.run(layer, qkv, qkv + slot);
  });
  const double seen = double(sequences) * tokens * (kRows - (tokens - 1) / 2.0);
  const double bytes = 2.0 * (shared ? kBlocks : blocks) * shape.group_stride();
  timings.push_back({"", bytes / seconds, 4 * seen * shape.layers * shape.split_heads() * shape.head_dim / seconds,
                     shape.format().is_coded});
  std::snprintf(timings.back().name, sizeof(Timing::name), "k%dv%d attention, %d x %d tokens%s%s", shape.key_bits,
                shape.value_bits, sequences, tokens, shared ? ", shared" : "", may_round ? ", w8a8" : "");
}

}  // namespace
}  // namespace kvtide::KVTIDE_ISA

int main(int count, char** arguments) {
  using namespace kvtide;
  using namespace kvtide::KVTIDE_ISA;
  const auto argument = [&](int at, int otherwise) { return at < count ? std::atoi(arguments[at]) : otherwise; };
  ThreadPool threads(argument(1, int(std::thread::hardware_concurrency())));
  const int hidden = argument(2, 576), inner = argument(3, 1536);
  Shape shape{1, argument(4, 9), argument(5, 3), argument(6, 64), 16, 16, argument(7, 0) != 0};
  shape.check();
  // A shared machine's speed drifts, so the ceilings are the best of several, taken between the kernels.
  std::vector<Timing> timings;
  Ceilings best(threads);
  for (const Kind& kind : kKinds) {
    time_products(threads, timings, hidden, inner, kind);
    time_experts(threads, timings, kind);
    const Ceilings now(threads);
    for (auto rate : {&Ceilings::bytes, &Ceilings::float_operations, &Ceilings::integer_operations}) {
      best.*rate = std::max(best.*rate, now.*rate);
    }
  }
  for (const auto& bits : {std::pair{16, 16}, {8, 8}, {8, 4}, {4, 4}}) {
    std::tie(shape.key_bits, shape.value_bits) = bits;
    time_attention(threads, timings, shape, 1, 1, false);
    time_attention(threads, timings, shape, 8, 1, false);
    time_attention(threads, timings, shape, 16, 1, true);
    time_attention(threads, timings, shape, 1, 256, false);
    time_attention(threads, timings, shape, 1, 256, false, true);
  }
  std::printf("ceilings: %.1f GB/s, %.0f GOP/s in floats, %.0f GOP/s in integers\n", best.bytes / 1e9,
              best.float_operations / 1e9, best.integer_operations / 1e9);
  for (const Timing& timing : timings) {
    const double peak = timing.is_integer ? best.integer_operations : best.float_operations;
    std::printf("%-42s%6.1f GB/s (%3.0f%%) %6.0f GOP/s (%3.0f%%)\n", timing.name, timing.bytes / 1e9,
                100 * timing.bytes / best.bytes, timing.operations / 1e9, 100 * timing.operations / peak);
  }
}
