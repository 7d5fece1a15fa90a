// The calls of driver.cpp that pack weights and record operations. piped_operations.py is the other end.
#pragma once

#include <list>

inline int record_operation(kvtide::Model& model, int call, const std::vector<int32_t>& n,
                            const std::vector<float>& first, const std::vector<float>& second) {
  using namespace kvtide;
  static std::list<std::vector<uint8_t>> tables;
  const auto floats = receive<float>;
  const auto ints = receive<int32_t>;
  switch (call) {
    case 'M':
      return model.add_matrix({Format(n[0]), receive<uint8_t>().data()}, n[1], n[2], n[3], Format(n[4]), first);
    case 'T':
      return model.add_table({Format(n[0]), tables.emplace_back(receive<uint8_t>()).data()}, n[1], n[2]);
    case 'W':
      return int(model.weight_bytes());
    case 'E':
      return model.embed(n[0], first[0]);
    case 'N':
      return model.norm(n[0], first, n[1], second[0]);
    case 'L': {
      const auto numbers = floats();
      return model.linear(n[0], first, n[1], second, n[2], numbers[0],
                          {Activation::Kind(n[3]), numbers[1], numbers[2]});
    }
    case 'B':
      return model.linear_by_head(n[0], std::span(n).subspan(1));
    case 'C':
      return model.columns(n[0], n[1], n[2]);
    case 'J':
      return model.join(n);
    case 'A':
      return model.add(n[0], n[1], first[0]);
    case 'G':
      return model.gate(n[0], n[1], Squash(n[2]));
    case 'V':
      return model.convolve(n[0], ints(), first, second, Squash(n[1]));
    case 'R': {
      const auto skip = floats(), limits = floats();
      return model.scan(n[0], n[1], ints(), {bool(n[2]), n[3], n[4], n[5], n[6], limits[0], limits[1]}, first, second,
                        skip);
    }
    case 'X': {
      const auto projection = [&] { return Projection{ints(), floats(), floats()[0]}; };
      const auto clamp = floats();
      const Mixture mixture{projection(),
                            projection(),
                            projection(),
                            {Activation::Kind(n[3]), clamp[0], clamp[1]},
                            {n[4], bool(n[5]), bool(n[6]), n[7], n[8]},
                            floats(),
                            floats()};
      return model.experts({n[0], first}, {n[1], second}, mixture, n[2]);
    }
    case 'S':
      return model.select(n[0]);
    default:
      model.head(n[0], first, n[1], second[0], second.size() > 1 ? std::optional(second[1]) : std::nullopt);
      return 0;
  }
}
