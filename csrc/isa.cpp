#include "isa.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kvtide {

#define KVTIDE_DECLARE(isa)     \
  namespace isa {               \
  extern const Kernels kernels; \
  }
KVTIDE_DECLARE(portable)
KVTIDE_DECLARE(avx2)
KVTIDE_DECLARE(avx512)
KVTIDE_DECLARE(avx512_vnni)
KVTIDE_DECLARE(neon)

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
  if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) found.push_back({"avx512_vnni", &avx512_vnni::kernels});
      found.push_back({"avx512", &avx512::kernels});
    }
    found.push_back({"avx2", &avx2::kernels});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon", &neon::kernels});
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back({"neon", &neon::kernels});
#endif
  found.push_back({"portable", &portable::kernels});
  return found;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : detect()) names.emplace_back(isa.name);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Isa& isa : detect()) {
    if (name == isa.name) return *isa.kernels;
  }
  throw std::invalid_argument("this processor does not run the instruction set " + name);
}

}  // namespace kvtide
