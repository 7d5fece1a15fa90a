// How a Model records each operation.
#include <algorithm>
#include <cmath>

#include "model.h"
#include "require.h"

namespace kvtide {
namespace {

constexpr int kTaskFloats = 8192;  // fewer take less time than handing them to another core

float checked(float scale) {
  require(std::isfinite(scale), "a scale must be finite");
  return scale;
}

Activation checked(Activation activation, const Matrix& matrix) {
  const auto [kind, alpha, limit] = activation;
  require(kind >= Activation::kNone && kind <= Activation::kCap, "there is no such activation");
  require(matrix.gated == (kind >= Activation::kSwiglu && kind <= Activation::kClampedSwiglu),
          "gated matrices, and only those, need a gated activation");
  require(std::isfinite(alpha) && std::isfinite(limit), "an activation's alpha and limit must be finite");
  require(limit > 0 || (kind != Activation::kClampedSwiglu && kind != Activation::kCap), "a limit must be positive");
  return activation;
}

Squash checked(Squash squash) {
  require(squash >= Squash::kIdentity && squash <= Squash::kGelu, "there is no such squash");
  return squash;
}

}  // namespace

// Defines a value whose rows are each written by write(row, target).
template <class Write>
int Model::define_by_row(ValueShape shape, Write write) {
  const int task_rows = ceil_div(kTaskFloats, shape.width);
  return values_.define(shape, [=, this](float* result, int rows) {
    threads_.run(ceil_div(rows, task_rows), [&](int task, int) {
      for (size_t row = task * task_rows; row < size_t(std::min((task + 1) * task_rows, rows)); ++row) {
        write(row, result + row * padded(shape.width));
      }
    });
  });
}

int Model::embed(int number, float scale) {
  const auto turn = take_turn();
  const Matrix table = matrices_.table(number);
  require(!table.gated && !table.parts, "an embedding cannot be gated, or have parts");
  const int value = define_by_row({table.inputs, false}, [=, this, scale = checked(scale)](size_t row, float* target) {
    kernels_.unpack_row(table, step_->tokens[row], target);
    for (float& number : std::span(target, table.inputs)) number *= scale;
  });
  embeddings_ = std::min(embeddings_, table.outputs);
  return value;
}

int Model::norm(int x, Vector gain, int run, float epsilon) {
  const auto turn = take_turn();
  const ValueShape shape = values_.use(x);
  require(run >= 1 && shape.width % run == 0, "a norm's runs must fill the row");
  require(epsilon >= 0 && std::isfinite(epsilon), "a norm's epsilon must be finite, and not negative");
  require(!gain.empty(), "a norm needs a gain");
  return define_by_row(shape, [=, this, gain = matrices_.keep(gain, shape.width)](size_t row, float* target) {
    kernels_.norm_row(row_of(x, row), gain, run, epsilon, target, shape.width);
  });
}

int Model::linear(int x, Vector gain, int matrix, Vector bias, int residual, float scale, Activation activation) {
  const auto turn = take_turn();
  residual = whole(residual);
  Product product = describe_product(x, gain, matrix, bias, scale, activation);
  const ValueShape shape{product.matrix.outputs, values_.use(x).per_draw};
  require(!product.matrix.gated || residual == -1, "a gated product takes no residual");
  use_residual(residual, shape);
  return values_.define(shape, [=, this](float* result, int rows) mutable {
    product.x = values_.rows(x);
    product.residual = residual == -1 ? nullptr : values_.data(residual);
    product.y = result;
    product.rows = rows;
    matrices_.multiply(product);
  });
}

// The kernels read and write whole groups, so a head of another size is padded before, and unpadded after.
int Model::linear_by_head(int x, std::span<const int> matrices) {
  const auto turn = take_turn();
  require(!matrices.empty(), "a product by head needs a head");
  const Matrix first = matrices_.at(matrices[0]);
  const size_t heads = matrices.size(), input_stride = padded(first.inputs), output_stride = padded(first.outputs);
  require(size_t(values_.shape(x).width) == heads * first.inputs, "a value is not as wide as the heads' inputs");
  require(heads * std::max(input_stride, output_stride) <= kMaxWidth, "a value is too wide");
  std::vector<Product> products;
  for (const int number : matrices) {
    const Matrix& matrix = matrices_.at(number);
    require(!matrix.gated && are_alike(matrix, first), "the heads need plain matrices of one shape");
    products.push_back({.matrix = matrix, .y_stride = heads * output_stride});
  }
  const auto respace = [&](int value, int width, int from, int to) {
    if (from == to) return value;
    std::vector<Piece> pieces;
    for (int head = 0; head < int(heads); ++head) pieces.push_back({value, head * from, width, head * to});
    return assemble(pieces, int(heads) * to);
  };
  x = respace(x, first.inputs, first.inputs, int(input_stride));
  const ValueShape shape{int(heads * output_stride), values_.use(x).per_draw};
  const int y = values_.define(shape, [=, this](float* result, int rows) mutable {
    if (rows == 0) return;
    for (size_t head = 0; head < heads; ++head) {
      products[head].x = {values_.data(x) + head * input_stride, values_.rows(x).stride};
      products[head].y = result + head * output_stride;
      products[head].rows = rows;
    }
    matrices_.multiply_all(products);
  });
  return respace(y, first.outputs, int(output_stride), first.outputs);
}

int Model::columns(int x, int start, int stop) {
  const auto turn = take_turn();
  const int width = values_.shape(x).width;
  require(start >= 0 && start < stop && stop <= width, "the columns must lie within the row");
  if (start % kGroup == 0 && (stop % kGroup == 0 || stop == width)) return values_.view(x, start, stop - start);
  return assemble({{x, start, stop - start, 0}}, stop - start);
}

int Model::join(std::span<const int> parts) {
  const auto turn = take_turn();
  require(!parts.empty(), "there is nothing to join");
  std::vector<Piece> pieces;
  int width = 0;
  for (const int part : parts) {
    width += pieces.emplace_back(Piece{part, 0, values_.shape(part).width, width}).width;
    require(width <= kMaxWidth, "a value is too wide");
  }
  return assemble(pieces, width);
}

int Model::add(int x, int y, float scale) {
  const auto turn = take_turn();
  const ValueShape shape = values_.use(x);
  require(values_.use(y) == shape, "the terms of a sum must have one shape");
  return define_by_row(shape, [=, this, scale = checked(scale)](size_t row, float* target) {
    kernels_.add_row(row_of(x, row), row_of(y, row), scale, target, shape.width);
  });
}

int Model::gate(int x, int by, Squash squash) {
  const auto turn = take_turn();
  const ValueShape shape = values_.use(x);
  const bool by_one = values_.use(by) == ValueShape{1, shape.per_draw};
  require(by_one || values_.shape(by) == shape, "a value is gated by one of its shape, or by one column");
  return define_by_row(shape, [=, this, squash = checked(squash)](size_t row, float* target) {
    kernels_.gate_row(row_of(x, row), row_of(by, row), by_one, squash, target, shape.width);
  });
}

int Model::attend(int qkv, AttentionLayer described) {
  const auto turn = take_turn();
  require(!values_.shape(qkv).per_draw, "attention needs queries, keys and values for every token");
  qkv = whole(qkv);
  const int layer = attention_.add_layer(std::move(described), values_.use(qkv, Values::kAllRows).width);
  const ValueShape shape{attention_.output_width(layer), false};
  return values_.define(shape, [=, this, number = values_.size()](float* result, int) {
    attention_.run(layer, values_.data(qkv), result, values_.is_only_drawn(number));
  });
}

int Model::convolve(int x, std::span<const int32_t> places, Vector weights, Vector bias, Squash squash) {
  const auto turn = take_turn();
  const ValueShape shape = values_.use(x, Values::kAllRows);
  require(!shape.per_draw, "a convolution needs a row for every token");
  const size_t taps = weights.size() / shape.width;
  require(taps >= 1 && taps <= kMaxTaps, "a convolution must have from 1 to 64 taps");
  const Convolution convolution{int(taps), matrices_.keep(weights, shape.width, int(taps)), padded(shape.width),
                                matrices_.keep(bias, shape.width), checked(squash)};
  const StripPlaces strips = recurrences_.place(places, 1, int(taps) - 1, shape.width);
  return values_.define(shape, [=, this](float* result, int) {
    recurrences_.run(convolution, strips, values_.rows(x), result, padded(shape.width));
  });
}

int Model::scan(int qkv, int rates, std::span<const int32_t> places, Scan scan, Vector decay, Vector step_bias,
                Vector skip) {
  const auto turn = take_turn();
  for (const int size : {scan.key_heads, scan.key_dim, scan.heads, scan.value_dim}) {
    require(size >= 1 && size <= kMaxWidth, "a scan's heads are empty or too large");
  }
  require(scan.heads % scan.key_heads == 0, "a scan's heads must be a multiple of its key heads");
  const int64_t width = int64_t(scan.heads) * scan.value_dim;
  const ValueShape input = values_.use(qkv, Values::kAllRows);
  require(!input.per_draw && input.width == 2 * int64_t(scan.key_heads) * scan.key_dim + width,
          "a scan needs queries, keys and values for every token");
  require(values_.use(rates, Values::kAllRows) == ValueShape{scan.heads * (scan.is_delta ? 2 : 1), false},
          "a scan needs each head's rates for every token");
  require(scan.min_step <= scan.max_step, "a scan's step limits must be in order");
  require(!decay.empty() && !step_bias.empty(), "a scan needs decays and step biases");
  scan.decay = matrices_.keep(decay, scan.heads);
  scan.step_bias = matrices_.keep(step_bias, scan.heads);
  scan.skip = matrices_.keep(skip, scan.heads);
  const StripPlaces strips = recurrences_.place(places, scan.heads, scan.key_dim, scan.value_dim);
  return values_.define({int(width), false}, [=, this](float* result, int) {
    recurrences_.run(scan, strips, values_.rows(qkv), values_.rows(rates), result, padded(int(width)));
  });
}

int Model::experts(Input x, Input routed_by, const Mixture& mixture, int residual) {
  const auto turn = take_turn();
  residual = whole(residual);
  const auto& [router, gate_up, down, activation, routing, choice_bias, gains] = mixture;
  require(router.matrices.size() == 1, "a router is one matrix");
  ExpertLayer layer{describe_product(routed_by.value, routed_by.gain, router.matrices[0], router.bias, router.scale),
                    describe_products(gate_up.matrices, gate_up.bias, gate_up.scale, activation),
                    describe_products(down.matrices, down.bias, 1, {}), routing, checked(down.scale)};
  layer.check();
  layer.shares_inputs = layer.are_staged_alike();
  const float* gain = describe_product(x.value, x.gain, gate_up.matrices[0], {}, 1, activation).gain;
  for (Product& product : layer.gate_ups) product.gain = gain;
  layer.choice_bias = matrices_.keep(choice_bias, layer.router.matrix.outputs);
  layer.gains = matrices_.keep(gains, layer.router.matrix.outputs);
  const ValueShape shape{layer.downs[0].matrix.outputs, values_.use(x.value).per_draw};
  require(values_.use(routed_by.value).per_draw == shape.per_draw, "the router must read the experts' rows");
  use_residual(residual, shape);
  return values_.define(shape, [=, this, x = x.value, routed_by = routed_by.value](float* result, int rows) {
    experts_.run(layer, values_.rows(x), values_.rows(routed_by), residual == -1 ? nullptr : values_.data(residual),
                 result, rows);
  });
}

int Model::select(int x) {
  const auto turn = take_turn();
  const ValueShape shape = values_.use(x, Values::kDrawnRows);
  require(!shape.per_draw, "the draws' rows are already selected");
  return define_by_row({shape.width, true}, [=, this](size_t row, float* target) {
    std::copy_n(row_of(x, step_->draws[row].token_index), shape.width, target);
  });
}

void Model::head(int x, Vector gain, int matrix, float scale, std::optional<float> cap) {
  const auto turn = take_turn();
  require(values_.use(x).per_draw && !matrices_.at(matrix).gated, "the head is a plain product of the draws' rows");
  head_ = describe_product(x, gain, matrix, {}, scale, cap ? Activation{Activation::kCap, 0, *cap} : Activation{});
  head_input_ = x;
  values_.finish();
}

void Model::set_gate(int layer, int x, Vector gain, int matrix, Vector bias) {
  const auto turn = take_turn();
  require(size_t(layer) < gates_.size(), "the pool has no such layer");
  require(values_.shape(x) == ValueShape{matrices_.at(matrix).inputs, false},
          "a gate needs its inputs for every token");
  require(matrices_.at(matrix).outputs == attention_.shape(0).kv_heads && !matrices_.at(matrix).gated,
          "a gate is a plain product with an output a KV head");
  gates_[layer] = {x, describe_product(x, gain, matrix, bias)};
}

// Columns that no piece covers are 0.
int Model::assemble(const std::vector<Piece>& pieces, int width) {
  const ValueShape shape{width, values_.shape(pieces[0].value).per_draw};
  for (const Piece& piece : pieces) {
    require(values_.use(piece.value).per_draw == shape.per_draw, "the parts to join must have the same rows");
  }
  return define_by_row(shape, [=, this](size_t row, float* target) {
    float* end = target;
    for (const Piece& piece : pieces) {
      std::fill(end, target + piece.place, 0.0f);
      end = std::copy_n(row_of(piece.value, row) + piece.start, piece.width, target + piece.place);
    }
    std::fill(end, target + width, 0.0f);
  });
}

// A copy in place of a view, for kernels that take no stride. It must precede every `use` by the same operation.
int Model::whole(int value) {
  if (value == -1) return value;
  const int width = values_.shape(value).width;
  return values_.is_view(value) ? assemble({{value, 0, width, 0}}, width) : value;
}

void Model::use_residual(int residual, ValueShape shape) {
  require(residual == -1 || values_.use(residual) == shape, "a residual must have the product's shape");
}

Product Model::describe_product(int x, Vector gain, int matrix, Vector bias, float scale, Activation activation) {
  Product product = describe_products({&matrix, 1}, bias, scale, activation)[0];
  require(values_.shape(x).width == product.matrix.inputs, "a value is not as wide as the matrix's inputs");
  product.gain = matrices_.keep(gain, product.matrix.inputs);
  return product;
}

// `biases` has each matrix's in turn.
std::vector<Product> Model::describe_products(std::span<const int> matrices, Vector biases, float scale,
                                              Activation activation) {
  require(matrices.empty() || biases.size() % matrices.size() == 0, "a bias has the wrong length");
  std::vector<Product> products;
  for (const int number : matrices) {
    const Matrix& matrix = matrices_.at(number);
    const size_t size = biases.size() / matrices.size();
    const float* bias = matrices_.keep(biases.subspan(products.size() * size, size), matrix.outputs, 1 + matrix.gated);
    products.push_back({.matrix = matrix,
                        .epsilon = epsilon_,
                        .bias = bias,
                        .scale = checked(scale),
                        .activation = checked(activation, matrix),
                        .y_stride = padded(matrix.outputs)});
  }
  return products;
}

}  // namespace kvtide
