// The nonlinear functions, as layers.py and operands.py define them.
#pragma once

#include "kernels/tile.h"

namespace kvtide::KVTIDE_ISA {

// x * sigmoid(by).
KVTIDE_INLINE Floats times_sigmoid(Floats x, Floats by) { return x / (1.0f + exp2(min(by * -kLog2E, splat(126.0f)))); }

KVTIDE_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// The tanh form, since (1 + tanh(z)) / 2 is sigmoid(2 z).
KVTIDE_INLINE Floats gelu(Floats x) {
  constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi)
  return times_sigmoid(x, x * fma(x * x, splat(0.044715f * kSlope), splat(kSlope)));
}

// limit * tanh(x / limit).
KVTIDE_INLINE Floats cap(Floats x, float limit) {
  const Floats small = exp2(abs(x) * (-2 * kLog2E / limit));
  const Floats size = limit * (1.0f - small) / (1.0f + small);
  return x > 0 ? size : x < 0 ? -size : x;  // a NaN stays one
}

KVTIDE_INLINE Floats squash(Squash kind, Floats x) {
  switch (kind) {
    case Squash::kIdentity:
      return x;
    case Squash::kSigmoid:
      return times_sigmoid(splat(1.0f), x);
    case Squash::kSilu:
      return silu(x);
    default:
      return gelu(x);
  }
}

// Of a gated matrix's outputs.
KVTIDE_INLINE Floats activate(const Activation& activation, Floats gate, Floats up) {
  if (activation.kind == Activation::kSwiglu) return silu(gate) * up;
  if (activation.kind == Activation::kGeglu) return gelu(gate) * up;
  const Floats limit = splat(activation.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return times_sigmoid(gate, gate * activation.alpha) * (up + 1.0f);
}

// Of any other's.
KVTIDE_INLINE Floats activate(const Activation& activation, Floats x) {
  if (activation.kind == Activation::kCap) return cap(x, activation.limit);
  return x < 0 ? Floats{} : x * x;
}

}  // namespace kvtide::KVTIDE_ISA
