// The native model behind a pipe, for instruction sets that Python here cannot load. emulation.py is the other end.
// A call is a letter, then arrays, each after its size in bytes; so is an answer, without the letter.
#include <cstdio>
#include <cstdlib>
#include <memory>

#ifdef KVTIDE_EMULATED
#include "simde_avx512.h"
#endif

#include "experts.cpp"
#include "kernels/table.cpp"
#include "matrices.cpp"
#include "memory.cpp"
#include "model.cpp"
#include "paged_attention.cpp"
#include "step.cpp"
#include "threads.cpp"

template <class Value>
std::vector<Value> receive() {
  uint64_t bytes = 0;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::abort();
  std::vector<Value> values(bytes / sizeof(Value));
  if (bytes && std::fread(values.data(), bytes, 1, stdin) != 1) std::abort();
  return values;
}

template <class Value>
void send(const std::vector<Value>& values) {
  const uint64_t bytes = values.size() * sizeof(Value);
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes) std::fwrite(values.data(), bytes, 1, stdout);
  std::fflush(stdout);
}

int main() {
  using namespace kvtide;
  std::vector<uint16_t> pool;
  std::unique_ptr<Model> model;
  for (int call; (call = std::getchar()) != EOF;) {
    const auto n = receive<int32_t>();
    const auto first = receive<float>(), second = receive<float>();
    int answer = 0;
    if (call == 'n') {
      const Shape shape{n[0], n[1], n[2], n[3], n[4], first[0], n[5], n[6]};
      const auto profile = receive<float>(), turns = receive<float>();
      pool.resize(shape.blocks * shape.block_stride());
      model = std::make_unique<Model>(
          emulated::kernels, 2, shape, pool.data(),
          AttentionSettings{second, first[1], true, n[7], profile, turns, {n.begin() + 8, n.end()}});
    } else if (call == 'm') {
      answer = model->add_matrix({Format(n[0]), receive<uint8_t>().data()}, n[1], n[2], n[3], Format(n[4]), first);
    } else if (call == 'w') {
      answer = int(model->weight_bytes());
    } else if (call == 'e') {
      answer = model->embed(n[0], first[0]);
    } else if (call == 'l') {
      answer = model->linear(n[0], first, n[1], second, n[2], receive<float>()[0]);
    } else if (call == 'x') {
      const auto gate_ups = receive<int32_t>(), downs = receive<int32_t>();
      answer = model->experts(n[0], first, n[1], gate_ups, downs, n[2], n[3], n[4], second[0]);
    } else if (call == 'a') {
      const auto scale = receive<float>(), beta = receive<float>();
      const QueryScaling scaling{scale.empty() ? std::nullopt : std::optional(scale[0]), beta[0], n[3]};
      answer = model->attend(n[0], n[1], n[2], first, second, scaling);
    } else if (call == 's') {
      answer = model->select(n[0]);
    } else if (call == 'h') {
      model->head(n[0], first, n[1], second[0]);
    } else if (call == 'q') {
      std::vector<uint16_t> block(n[1]);
      model->quantize_block(receive<uint16_t>(), n[0], block);
      send(block);
    } else {
      std::ranges::copy(receive<uint16_t>(), pool.begin());
      const auto ints = receive<int32_t>;
      const Step step{ints(), ints(), ints(), ints(), ints(), ints(), receive<Draw>(), receive<Edit>()};
      std::vector<float> logits(n[0]);
      const StepResult result = model->run(step, logits);
      send(pool), send(logits), send(result.tokens), send(result.logprobs), send(result.top_tokens);
      send(result.top_logprobs), send(result.out_of_range);
    }
    send(std::vector{answer});
  }
}
