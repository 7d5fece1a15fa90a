// The native model behind a pipe, for instruction sets that Python here cannot load. emulation.py is the other end.
// A call is a method's name, then its arguments. Each is an array after its size in bytes, as are the answers.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <string>

// In one unit, since the standard headers take most of the time to compile.
#include "attention/layers.cpp"
#include "attention/paged_attention.cpp"
#include "attention/shape.cpp"
#include "attention/sparse/page_cache.cpp"
#include "attention/sparse/sparse_attention.cpp"
#include "experts.cpp"
#include "matrices.cpp"
#include "memory.cpp"
#include "model.cpp"
#include "operations.cpp"
#include "recurrences.cpp"
#include "step.cpp"
#include "threads.cpp"
#include "values.cpp"

namespace kvtide::emulated {
extern const Kernels kernels;
}

using namespace kvtide;

std::list<std::vector<uint8_t>> received;  // all of the current call

template <class Value>
std::span<Value> receive() {
  uint64_t bytes = 0;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
  uint8_t* data = received.emplace_back(bytes).data();
  if (bytes && std::fread(data, bytes, 1, stdin) != 1) std::abort();
  return {reinterpret_cast<Value*>(data), bytes / sizeof(Value)};
}

template <class Value>
void send(std::span<Value> values) {
  const uint64_t bytes = values.size_bytes();
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes) std::fwrite(values.data(), bytes, 1, stdout);
}

// Becomes the next argument, of whatever type is wanted. A single number travels as a double, and None as nothing.
// Only braces take these in order.
struct {
  template <class Number>
    requires std::is_arithmetic_v<Number> || std::is_enum_v<Number>
  operator Number() const {
    return Number(std::conditional_t<std::is_enum_v<Number>, int, Number>(receive<double>()[0]));
  }
  template <class Value>
  operator std::vector<Value>() const {
    const auto values = receive<Value>();
    return {values.begin(), values.end()};
  }
  template <class Value>
  operator std::span<Value>() const {
    return receive<Value>();
  }
} next;

template <class Number>
std::optional<Number> maybe() {
  const auto given = receive<double>();
  return given.empty() ? std::nullopt : std::optional(Number(given[0]));
}

template <class Argument>
Argument read() {
  if constexpr (std::is_same_v<Argument, Source>) {
    return {next, receive<uint8_t>().data()};
  } else if constexpr (std::is_same_v<Argument, Input>) {
    return {next, next};
  } else if constexpr (std::is_same_v<Argument, Activation> || std::is_same_v<Argument, Projection>) {
    return {next, next, next};
  } else if constexpr (std::is_same_v<Argument, Mixture>) {
    return {read<Projection>(),
            read<Projection>(),
            read<Projection>(),
            read<Activation>(),
            {next, next, next, next, next},
            next,
            next};
  } else if constexpr (std::is_same_v<Argument, Scan> || std::is_same_v<Argument, Shape>) {
    return {next, next, next, next, next, next, next};
  } else if constexpr (std::is_same_v<Argument, Scheme>) {
    return {next, next, next, next, next, next, next, next, next};
  } else if constexpr (std::is_same_v<Argument, Rope>) {
    return {next, next, next, next};
  } else if constexpr (std::is_same_v<Argument, GroupSettings>) {
    return {next, next, next, next};
  } else if constexpr (std::is_same_v<Argument, AttentionLayer>) {
    return {next, next, next, next, next, {maybe<float>(), next, next}, next, next, next, maybe<bool>()};
  } else if constexpr (std::is_same_v<Argument, std::optional<float>>) {
    return maybe<float>();
  } else {
    return next.operator Argument();
  }
}

std::vector<uint8_t> pool;
std::unique_ptr<Model> model;

template <class Result, class... Arguments>
std::function<int()> serve(Result (Model::*method)(Arguments...)) {
  return [method] {
    struct Call {
      int result = 0;
      Call(decltype(method) own, Arguments... given) {
        if constexpr (std::is_void_v<Result>) {
          (*model.*own)(given...);
        } else {
          result = int((*model.*own)(given...));
        }
      }
    };
    return Call{method, read<std::decay_t<Arguments>>()...}.result;
  };
}

int create() {
  const int threads = next, blocks = next, block_bytes = next;
  pool.resize(size_t(blocks) * block_bytes);
  model.reset(new Model{emulated::kernels, threads, {pool.data(), blocks, size_t(block_bytes)}, next});
  return 0;
}

int quantize_block() {
  const int group = next, first_position = next;
  const auto halves = receive<uint16_t>(), block = receive<uint16_t>();
  model->quantize_block(group, halves, first_position, block);
  send(block);
  return 0;
}

int pack_rows() {
  const Scheme scheme = read<Scheme>();
  const int inputs = next, gated = next;
  const auto bytes = receive<const uint8_t>;
  const CodeArrays arrays{bytes(), bytes(), bytes(), bytes(), bytes(), bytes()};
  const auto target = receive<uint8_t>();
  model->pack_codes(scheme, inputs, gated, arrays, target);
  send(target);
  return 0;
}

int run() {
  std::memcpy(pool.data(), receive<uint8_t>().data(), pool.size());
  const auto logits = receive<float>();
  Step step{next, next, next, {}, next, next};
  for (int left = next; left > 0; --left) step.rows.push_back({next, next, next});
  for (int left = next; left > 0; --left) step.page_lists.push_back({next, next, next, next, receive<float>()});
  step.states = {next, next, next, next};
  step.read_budgets = {next, next};
  const StepResult result = model->run(step, logits);
  send(std::span(pool)), send(logits);
  for (const PageLists& lists : step.page_lists) send(lists.attention);
  send(std::span(result.tokens)), send(std::span(result.logprobs)), send(std::span(result.top_tokens));
  send(std::span(result.top_logprobs)), send(std::span(result.out_of_range));
  return 0;
}

#define METHOD(name) {#name, serve(&Model::name)}

int main() {
  const std::map<std::string, std::function<int()>> calls{{"create", create},
                                                          {"quantize_block", quantize_block},
                                                          {"pack_codes", pack_rows},
                                                          {"run", run},
                                                          METHOD(add_group),
                                                          METHOD(add_matrix),
                                                          METHOD(add_table),
                                                          METHOD(add_codes),
                                                          METHOD(packed_bytes),
                                                          METHOD(place_codes),
                                                          METHOD(join_matrices),
                                                          METHOD(weight_bytes),
                                                          METHOD(note_write),
                                                          METHOD(note_copy),
                                                          METHOD(embed),
                                                          METHOD(norm),
                                                          METHOD(linear),
                                                          METHOD(linear_by_head),
                                                          METHOD(columns),
                                                          METHOD(join),
                                                          METHOD(add),
                                                          METHOD(gate),
                                                          METHOD(attend),
                                                          METHOD(convolve),
                                                          METHOD(scan),
                                                          METHOD(experts),
                                                          METHOD(select),
                                                          METHOD(head)};
  for (decltype(received) tables;; received.clear()) {
    const auto letters = receive<char>();
    const std::string name(letters.begin(), letters.end());
    const int answer = calls.at(name)();
    if (name == "add_table" || name == "place_codes") tables.splice(tables.end(), received);
    send(std::span<const int>(&answer, 1));
    std::fflush(stdout);
  }
}
