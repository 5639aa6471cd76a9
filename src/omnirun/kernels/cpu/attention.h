// Paged attention, as a phase of a team. attention.py describes the cache and its tables.

#pragma once

#include "ops.h"

// One layer's keys and values, and where each of a step's rows lies in them.
template <class T>
struct PagedCache {
  T *keys, *values;  // [blocks, kv_heads, block_size, dim], with `block_stride` values from one block to the next
  int64_t kv_heads, block_size, dim, block_stride;
  const int64_t* tables;  // [slots, pages]
  int64_t pages;
  const int64_t *slots, *positions;  // [rows]

  // Where a KV head of one page of this row's sequence begins.
  int64_t page_offset(int64_t row, int64_t page, int64_t kv_head) const {
    return tables[slots[row] * pages + page % pages] * block_stride + kv_head * block_size * dim;
  }
};

template <class T>
PagedCache<T> paged_cache(const Tensor& keys, const Tensor& values, const Tensor& tables, const Tensor& slots,
                          const Tensor& positions) {
  return {.keys = data<T>(keys),
          .values = data<T>(values),
          .kv_heads = keys.size(1),
          .block_size = keys.size(2),
          .dim = keys.size(3),
          .block_stride = keys.stride(0),
          .tables = data<int64_t>(tables),
          .pages = tables.size(1),
          .slots = data<int64_t>(slots),
          .positions = data<int64_t>(positions)};
}

// `queries` and `out` are [rows, heads, dim]. T is float or BFloat.
template <class T>
void attend(Worker& worker, const PagedCache<T>& cache, const T* queries, int64_t rows, int64_t heads, int64_t window,
            float softcap, T* out);
