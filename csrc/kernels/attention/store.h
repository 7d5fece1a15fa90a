// Prepares a token's queries, and writes its keys and values to their pages.
#pragma once

#include "kernels/attention/coded_rows.h"
#include "kernels/attention/grid.h"
#include "kernels/attention/half_pages.h"
#include "kernels/attention/task_pages.h"

namespace kvtide::KVTIDE_ISA {

inline void prepare_query(const Attention& attention, int token, int head, float* query) {
  const float scale = attention.query_scales[token];
  if (attention.is_latent && head % 2) {
    for (int at = 0; at < attention.head_dim; ++at) query[at] *= scale;
    return;
  }
  rotate_head(attention, token, query, attention.query_gain, scale);
  if (attention.has_grids) round_to_grid(query, attention.head_dim);
  if (attention.format.is_coded && !attention.is_latent) stage_query(attention, token, head, query);
}

inline bool rotate_and_store(const Attention& attention, int token, int kv_head, int slot) {
  const int size = attention.head_dim, group = attention.heads / attention.kv_heads;
  float* row = attention.qkv + token * attention.qkv_stride;
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    prepare_query(attention, token, head, row + head * size);
  }
  if (!attention.has_keys) return true;
  float *key = row + (attention.heads + kv_head) * size, *value = key + attention.kv_heads * size;
  rotate_head(attention, token, key, attention.key_gain, 1);
  if (attention.value_norm) normalize_head(value, size, nullptr, attention.epsilon);
  uint16_t* page = page_at(attention, slot / kPageRows, kv_head);
  bool is_in_range = is_in_half_range(key, size) && is_in_half_range(value, size);
  if (attention.format.is_coded) {
    auto* bytes = reinterpret_cast<uint8_t*>(page);
    is_in_range &= store_coded_row(attention, token, kv_head, bytes, slot % kPageRows, key, value);
  } else {
    if (attention.has_grids) round_to_grid(key, size);
    store_half_row(page, slot % kPageRows, size, key, value);
  }
  return is_in_range;
}

}  // namespace kvtide::KVTIDE_ISA
