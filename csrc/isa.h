// Which instruction sets this build has and this processor runs.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace kvtide {

// Fastest first.
std::vector<std::string> supported_isas();

const Kernels& kernels_for(const std::string& isa);

}  // namespace kvtide
