// Compiled once for each instruction set.
#include "kernels/attention/attend.h"
#include "kernels/attention/observe.h"
#include "kernels/attention/store.h"

namespace kvtide::KVTIDE_ISA {

extern constinit const AttentionKernels attention_kernels{rotate_and_store, quantize_page, attend, fold_partials,
                                                          add_softmax};

}  // namespace kvtide::KVTIDE_ISA
