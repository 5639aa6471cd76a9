// Paged attention. It reads the keys and values of each row's context straight from the cache, without gathering them.

#include "attention.h"

#include <utility>

namespace {

constexpr int CHUNK = 4 * LANES;  // the vectorized kernels need a head size that is a multiple of this

// Multiplies one vector of `a` by one vector of `b`, and adds the products to the lanes of `sum`.
inline Floats add_products(Floats sum, const float* a, const float* b) { return sum + load_floats(a) * load_floats(b); }
inline Floats add_products(Floats sum, const BFloat* a, const BFloat* b) {
  const Words x = load<Words>(a), y = load<Words>(b);
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)y);
#else
  return sum + bits<Floats>(x << 16) * bits<Floats>(y << 16) + bits<Floats>(x >> 16 << 16) * bits<Floats>(y >> 16 << 16);
#endif
}

// The sums of neighbouring lanes: first those of `a`, then those of `b`.
template <int... I>
inline Floats add_neighbours(Floats a, Floats b, std::integer_sequence<int, I...>) {
  return Floats{(2 * I < LANES ? a : b)[2 * I % LANES]...} + Floats{(2 * I < LANES ? a : b)[2 * I % LANES + 1]...};
}

// A query's dot products with COUNT keys. Each is spread as partial sums over LANES / COUNT neighbouring lanes.
template <int COUNT, class T>
[[gnu::always_inline]] inline Floats score(const T* query, const T* keys, const int64_t* offsets, int64_t dim) {
  if constexpr (COUNT == 1) {
    Floats sum = {};
    for (int64_t d = 0; d < dim; d += CHUNK)
      for (int at = 0; at < CHUNK; at += sizeof(Floats) / sizeof(T))
        sum = add_products(sum, query + d + at, keys + *offsets + d + at);
    return sum;
  } else {
    const Floats first = score<COUNT / 2>(query, keys, offsets, dim);
    const Floats second = score<COUNT / 2>(query, keys, offsets + COUNT / 2, dim);
    return add_neighbours(first, second, std::make_integer_sequence<int, LANES>());
  }
}

// Softmax of the first `count` scores, in place. The scores from `count` up to `padded` become zero.
inline void softmax(float* scores, int64_t count, int64_t padded, float scale, float softcap) {
  if (softcap) {
    for (int64_t i = 0; i < count; i++) scores[i] = softcap * std::tanh(scores[i] * scale / softcap);
    scale = 1;
  }
  std::fill(scores + count, scores + padded, -INFINITY);
  const float top = largest(scores, padded);
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < padded; i++) total += scores[i] = decay((scores[i] - top) * scale);
  const float share = 1 / total;
  for (int64_t i = 0; i < padded; i++) scores[i] *= share;
}

template <class T>
inline void prefetch(const T* values, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(values + i, 0, 2);
}

// The keys and values that some query heads of one row attend to.
template <class T>
struct Context {
  const T *keys, *values;
  const int64_t* offsets;  // of `count` positions. The last is repeated up to `padded`, a multiple of LANES.
  int64_t count, padded, dim;
  const T* next_keys;  // those of the next KV head, at the same offsets
  float softcap;
};

// Attention for HEADS query heads that share a context.
//
// Memory stays busy throughout: the values are fetched while the keys are scored, and the next head's keys after that.
template <class T, int HEADS, int DIM = 0>
void attend_heads(const T* queries, const Context<T>& context, float* scores, T* out) {
  const auto [keys, values, offsets, count, padded, any_dim, next_keys, softcap] = context;
  if constexpr (!DIM) {  // the usual sizes are unrolled
    if (any_dim == 64 || any_dim == 128)
      return (any_dim == 64 ? attend_heads<T, HEADS, 64> : attend_heads<T, HEADS, 128>)(queries, context, scores, out);
  }
  const int64_t dim = DIM ? DIM : any_dim;
  for (int64_t i = 0; i < padded; i += LANES)
#pragma GCC unroll 1
    for (int head = 0; head < HEADS; head++) {
      for (int64_t own = i + head * LANES / HEADS; own < i + (head + 1) * LANES / HEADS; own++)
        prefetch(values + offsets[own], dim);
      store_floats(scores + head * padded + i, score<LANES>(queries + head * dim, keys, offsets + i, dim));
    }
  for (int head = 0; head < HEADS; head++)
    softmax(scores + head * padded, count, padded, 1 / std::sqrt(float(dim)), softcap);
  for (int64_t d = 0; d < dim; d += CHUNK) {
    Floats sums[HEADS][CHUNK / LANES] = {};
    for (int64_t i = 0; i < count; i++) {
      prefetch(next_keys + offsets[i] + d, CHUNK);
#pragma GCC unroll 4
      for (int v = 0; v < CHUNK / LANES; v++) {
        const Floats value = load_floats(values + offsets[i] + d + v * LANES);
#pragma GCC unroll 4
        for (int head = 0; head < HEADS; head++) sums[head][v] += scores[head * padded + i] * value;
      }
    }
    for (int head = 0; head < HEADS; head++)
      for (int v = 0; v < CHUNK / LANES; v++) store_floats(out + head * dim + d + v * LANES, sums[head][v]);
  }
}

// Attention for one query head. This is the fallback for a head size that is not a multiple of CHUNK.
template <class T>
void attend_plainly(const T* query, const Context<T>& context, float* scores, T* out) {
  const T *keys = context.keys, *values = context.values;
  const int64_t *offsets = context.offsets, count = context.count, padded = context.padded, dim = context.dim;
  for (int64_t i = 0; i < count; i++) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t d = 0; d < dim; d++) sum += widen(query[d]) * widen(keys[offsets[i] + d]);
    scores[i] = sum;
  }
  softmax(scores, count, padded, 1 / std::sqrt(float(dim)), context.softcap);
  std::vector<float> sums(dim);
  for (int64_t i = 0; i < count; i++)
    for (int64_t d = 0; d < dim; d++) sums[d] += scores[i] * widen(values[offsets[i] + d]);
  for (int64_t d = 0; d < dim; d++) store(out + d, sums[d]);
}

}  // namespace

template <class T>
void attend(Worker& worker, const PagedCache<T>& cache, const T* queries, int64_t rows, int64_t heads, int64_t window,
            float softcap, T* out) {
  const int64_t dim = cache.dim, block_size = cache.block_size, group = heads / cache.kv_heads;
  int64_t together = dim % CHUNK ? 1 : 4;  // query heads in one job, which share each read of a value
  while (group % together) together--;
  constexpr std::array KERNELS = {attend_plainly<T>, attend_heads<T, 1>, attend_heads<T, 2>, attend_heads<T, 3>,
                                  attend_heads<T, 4>};
  const auto kernel = KERNELS[dim % CHUNK ? 0 : together];
  // The rows of a prompt read the same keys, so they take each head in turn. Decodes take each row in turn, whose
  // heads lie next to each other. Prompts come last in a batch.
  const bool has_prompt = rows > 1 && cache.slots[rows - 1] == cache.slots[rows - 2];
  const int64_t row_jobs = heads / together;
  worker.share(row_jobs * rows, [&](int64_t job) {
    thread_local std::vector<int64_t> offset_storage;
    thread_local std::vector<float> scores;
    const int64_t row = has_prompt ? job % rows : job / row_jobs;
    const int64_t head = (has_prompt ? job / rows : job % row_jobs) * together;
    const int64_t end = cache.positions[row] + 1, first = window ? std::max<int64_t>(0, end - window) : 0;
    const int64_t count = end - first, padded = divide_up(count, LANES) * LANES;
    offset_storage.resize(padded);
    scores.resize(together * padded);
    int64_t* offsets = offset_storage.data();
    for (int64_t at = first, page = first / block_size; at < end; page++) {
      const int64_t origin = cache.page_offset(row, page, head / group) - page * block_size * dim;
      for (const int64_t stop = std::min(end, (page + 1) * block_size); at < stop; at++)
        offsets[at - first] = origin + at * dim;
    }
    std::fill(offsets + count, offsets + padded, offsets[count - 1]);
    const int64_t own = (row * heads + head) * dim;
    const T* next_keys = cache.keys + block_size * dim;
    const Context<T> context = {cache.keys, cache.values, offsets, count, padded, dim, next_keys, softcap};
    kernel(queries + own, context, scores.data(), out + own);
  });
}

template void attend(Worker&, const PagedCache<float>&, const float*, int64_t, int64_t, int64_t, float, float*);
template void attend(Worker&, const PagedCache<BFloat>&, const BFloat*, int64_t, int64_t, int64_t, float, BFloat*);

namespace {

Tensor attend_op(Tensor queries, Tensor keys, Tensor values, Tensor tables, Tensor slots, Tensor positions, Tensor,
                 int64_t window, double softcap) {
  STD_TORCH_CHECK(queries.is_contiguous() && slots.is_contiguous() && positions.is_contiguous(),
                  "attend: the inputs must be contiguous");
  const int64_t rows = queries.size(0), heads = queries.size(1), dim = queries.size(2);
  Tensor out = empty({rows, heads * dim}, dtype_of(queries));
  const auto run = [&]<class T>(T* result) {
    const auto cache = paged_cache<T>(keys, values, tables, slots, positions);
    const T* own = data<T>(queries);
    run_team(0, [&](Worker& worker) { attend(worker, cache, own, rows, heads, window, softcap, result); });
  };
  is_bfloat(queries) ? run(data<BFloat>(out)) : run(data<float>(out));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) { library.impl("attend_cpu", TORCH_BOX(&attend_op)); }
