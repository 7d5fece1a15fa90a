// Compiled once for each instruction set.
#include "kernels/attention/attend.h"
#include "kernels/attention/observe.h"
#include "kernels/attention/store.h"
#include "kernels/sketches/page_scores.h"
#include "kernels/sketches/sketch.h"

namespace kvtide::KVTIDE_ISA {

extern constinit const AttentionKernels attention_kernels{rotate_and_store, quantize_page, attend,
                                                          fold_partials,    add_softmax,   sketch_page,
                                                          score_pages,      sum_shares,    nth_greatest};

}  // namespace kvtide::KVTIDE_ISA
