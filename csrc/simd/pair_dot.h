// Dot (see portable.h) for x86 without VNNI.
//
// vpmaddubsw yields 16-bit sums of two products, and the usual next step widens every one of them. Here they are
// added up in 16 bits, which saves a third of the instructions. The kernels bound their values
// so that no pair saturates and each finished sum fits; what wraps on the way does no harm.
#pragma once

namespace kvtide::KVTIDE_ISA {

KVTIDE_INLINE Ints add_short_pairs(Ints sum, Ints a, Ints b) { return opaque(sum + multiply_short_pairs(a, b)); }

struct Dot {
  using Weights = Bytes;
  using Sum = uint16_t __attribute__((vector_size(4 * kLanes)));
  using Scale = Ints;
  using Total = Ints;
  static constexpr bool kIsShort = true, kIsSigned = false;

  static KVTIDE_INLINE int32_t correction(int32_t first, int32_t second, int32_t centre) {
    return int32_t(uint32_t(-centre * second) << 16 | uint16_t(-centre * first));
  }
  static KVTIDE_INLINE Sum start(int32_t correction) { return Sum(splat(correction)); }
  static KVTIDE_INLINE Weights weights(Bytes stored) { return stored; }
  static KVTIDE_INLINE void add(Sum (&sums)[2], const Weights (&weights)[2], const int8_t* inputs, int quad) {
    // Both multiplications go first: with the two kinds of instruction alternating, Zen 3 fills its pipes worse.
    const Ints four = splat(load<int32_t>(inputs + 4 * quad));
    const Ints first = opaque(multiply_byte_pairs(weights[0], four));
    const Ints second = opaque(multiply_byte_pairs(weights[1], four));
    sums[0] = opaque(sums[0] + Sum(first));
    sums[1] = opaque(sums[1] + Sum(second));
  }
  static KVTIDE_INLINE Scale scale(Ints stored) { return stored << 16 | stored; }
  static KVTIDE_INLINE Total widen(Sum sum, Scale scale) { return multiply_short_pairs(Ints(sum), scale); }
  static KVTIDE_INLINE Floats finish(Sum sum, Scale scale) {
    return __builtin_convertvector(widen(sum, scale), Floats);
  }
};

}  // namespace kvtide::KVTIDE_ISA
