// CPU versions of the ops whose PyTorch definitions lie beside this file. native.py builds it for the host.
// Each output row is summed in an order that ignores the other rows, so a batch never changes a result.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 12;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_ROWS = 3;
#else
constexpr int LANES = 4, TILE_ROWS = 2;
#endif
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t BFloat;

template <class To>
inline To load(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class To, class From>
inline To bits(From from) {
  return __builtin_bit_cast(To, from);
}

inline float widen(float x) { return x; }
inline float widen(BFloat x) { return bits<float>(uint32_t(x) << 16); }
inline void store(float* to, float x) { *to = x; }
inline void store(BFloat* to, float x) {  // rounds to nearest even
  const uint32_t word = bits<uint32_t>(x);
  *to = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

bool is_bfloat(const Tensor& tensor) { return tensor.scalar_type() == ScalarType::BFloat16; }

Tensor empty(std::vector<int64_t> sizes, int32_t dtype) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size() - 1; i > 0; i--) strides[i - 1] = strides[i] * sizes[i];
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

int32_t dtype_of(const Tensor& tensor) {
  return is_bfloat(tensor) ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float32();
}

// exp(x) for x <= 0, to about one unit in the last place, in a form that compilers vectorize.
inline float decay(float x) {
  const float clamped = x > -87.f ? x : -87.f;
  const float shifted = clamped * 1.44269504f + 12582912.f;  // 1.5 * 2^23 leaves the rounded value in the low bits
  const float twos = shifted - 12582912.f;
  const float r = clamped - twos * 0.693359375f + twos * 2.12194440e-4f;
  const float series =
      1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r / 5040))))));
  return x > -87.f ? series * bits<float>((bits<uint32_t>(shifted) + 127) << 23) : 0.f;
}

inline float largest(const float* values, int64_t count) {
  float best = -INFINITY;
#pragma omp simd reduction(max : best)
  for (int64_t i = 0; i < count; i++) best = values[i] > best ? values[i] : best;
  return best;
}

// Linear. A weight is [panels, depth, PANEL] words; a word holds one float32 or two consecutive bfloat16 inputs.

constexpr int PANEL = 32, VECTORS = PANEL / LANES, BLOCK_ROWS = 96, PREFETCH_WORDS = 1024;

// Inputs in one running sum. Short runs keep the rounding error of a float32 product as low as a BLAS library's.
template <class T>
constexpr int64_t RUN = sizeof(T) == 4 ? 64 : 4096;

struct Product {
  int64_t inputs, outputs, taps, dilation;
};

inline Floats accumulate(Floats sum, Words weights, const float* x) { return sum + bits<Floats>(weights) * *x; }
inline Floats accumulate(Floats sum, Words weights, const BFloat* x) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(load<int32_t>(x)));
#else
  return sum + bits<Floats>(weights << 16) * widen(x[0]) + bits<Floats>(weights & 0xffff0000u) * widen(x[1]);
#endif
}

template <class T, int ROWS>
void multiply_tile(const Product shape, const T* x, const uint32_t* panel, T* out, int64_t rows, int64_t columns) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return multiply_tile<T, ROWS - 1>(shape, x, panel, out, rows, columns);
  }
  float totals[ROWS][PANEL] = {};
  for (int64_t tap = 0; tap < shape.taps; tap++, x += shape.dilation * shape.inputs)
    for (int64_t first = 0; first < shape.inputs; first += RUN<T>) {
      Floats sums[ROWS][VECTORS] = {};
      for (int64_t k = first, end = std::min(shape.inputs, first + RUN<T>); k < end; k += 4 / sizeof(T)) {
        __builtin_prefetch(panel + PREFETCH_WORDS);
        __builtin_prefetch(panel + PREFETCH_WORDS + 16);
#pragma GCC unroll 16
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
          for (int v = 0; v < VECTORS; v++)
            sums[r][v] = accumulate(sums[r][v], load<Words>(panel + v * LANES), x + r * shape.inputs + k);
        panel += PANEL;
      }
#pragma GCC unroll 16
      for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) {
          const Floats total = load<Floats>(&totals[r][v * LANES]) + sums[r][v];
          std::memcpy(&totals[r][v * LANES], &total, sizeof total);
        }
    }
#pragma GCC unroll 1
  for (int r = 0; r < ROWS; r++)
    for (int c = 0; c < columns; c++) store(out + r * shape.outputs + c, totals[r][c]);
}

template <class T>
void multiply(const Product shape, const Tensor& input, const Tensor& weight, const Tensor& output) {
  const int64_t batch = input.dim() == 3 ? input.size(0) : 1;
  const int64_t length = input.size(input.dim() - 2), rows = output.size(output.dim() - 2);
  const int64_t panels = weight.size(0), depth = weight.size(1), blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
  const T* x = data<T>(input);
  const uint32_t* words = data<uint32_t>(weight);
  T* out = data<T>(output);
#pragma omp parallel for collapse(3) schedule(static)
  for (int64_t b = 0; b < batch; b++)
    for (int64_t block = 0; block < blocks; block++)
      for (int64_t p = 0; p < panels; p++) {
        const int64_t end = std::min(rows, (block + 1) * BLOCK_ROWS);
        for (int64_t r = block * BLOCK_ROWS; r < end; r += TILE_ROWS)
          multiply_tile<T, TILE_ROWS>(shape, x + (b * length + r) * shape.inputs, words + p * depth * PANEL,
                                      out + (b * rows + r) * shape.outputs + p * PANEL, end - r,
                                      std::min<int64_t>(PANEL, shape.outputs - p * PANEL));
      }
}

Tensor linear(Tensor x, Tensor weight, int64_t outputs, int64_t taps, int64_t dilation) {
  const Product shape = {x.size(x.dim() - 1), outputs, taps, dilation};
  STD_TORCH_CHECK(x.scalar_type() == weight.scalar_type() && x.is_contiguous() &&
                      taps * shape.inputs == weight.size(1) * weight.size(3),
                  "linear: the input does not fit the packed weight");
  const int64_t rows = x.size(x.dim() - 2) - (taps - 1) * dilation;
  Tensor out = x.dim() == 3 ? empty({x.size(0), rows, outputs}, dtype_of(x)) : empty({rows, outputs}, dtype_of(x));
  is_bfloat(x) ? multiply<BFloat>(shape, x, weight, out) : multiply<float>(shape, x, weight, out);
  return out;
}

// Attention. It reads each live key and value where it lies.

inline Floats load_floats(const float* from) { return load<Floats>(from); }
inline Floats load_floats(const BFloat* from) {
  typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
  return bits<Floats>(__builtin_convertvector(load<Halves>(from), Words) << 16);
}

inline float sum_lanes(Floats vector) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  std::memcpy(parts, &vector, sizeof vector);
  for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// One query against the keys and values at `offsets`. With DIM known, the running sums fit in registers.
template <class T, int DIM>
void attend_one(const T* query, const T* keys, const T* values, const int64_t* offsets, int64_t count,
                int64_t any_dim, float* scores, T* out) {
  const int64_t dim = DIM ? DIM : any_dim, whole = dim / LANES * LANES;
  const float scale = 1 / std::sqrt(float(dim));
  for (int64_t i = 0; i < count; i++) {
    const T* key = keys + offsets[i];
    Floats sums = {};
    for (int64_t d = 0; d < whole; d += LANES) sums += load_floats(query + d) * load_floats(key + d);
    float score = sum_lanes(sums);
    for (int64_t d = whole; d < dim; d++) score += widen(query[d]) * widen(key[d]);
    scores[i] = score * scale;
  }
  const float top = largest(scores, count);
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; i++) total += scores[i] = decay(scores[i] - top);
  constexpr int HELD = DIM ? DIM / LANES : 1;
  for (int64_t d = 0; d < whole; d += HELD * LANES) {
    Floats sums[HELD] = {};
    for (int64_t i = 0; i < count; i++)
      for (int v = 0; v < HELD; v++) sums[v] += scores[i] * load_floats(values + offsets[i] + d + v * LANES);
    float flat[HELD * LANES];
    std::memcpy(flat, sums, sizeof sums);
    for (int i = 0; i < HELD * LANES; i++) store(out + d + i, flat[i] / total);
  }
  for (int64_t d = whole; d < dim; d++) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++) sum += scores[i] * widen(values[offsets[i] + d]);
    store(out + d, sum / total);
  }
}

template <class T>
void attend_all(const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& tables,
                const Tensor& slots, const Tensor& positions, int64_t window, const Tensor& output) {
  const int64_t rows = queries.size(0), heads = queries.size(1), dim = queries.size(2);
  const int64_t kv_heads = keys.size(1), block_size = keys.size(2), group = heads / kv_heads, width = tables.size(1);
  const T *q = data<T>(queries), *k = data<T>(keys), *v = data<T>(values);
  const int64_t *table = data<int64_t>(tables), *slot = data<int64_t>(slots), *position = data<int64_t>(positions);
  T* out = data<T>(output);
  const auto kernel = dim == 64 ? attend_one<T, 64> : dim == 128 ? attend_one<T, 128> : attend_one<T, 0>;
#pragma omp parallel
  {
    std::vector<int64_t> offsets;
    std::vector<float> scores;
#pragma omp for collapse(2) schedule(static, 1)
    for (int64_t kv = 0; kv < kv_heads; kv++)
      for (int64_t row = 0; row < rows; row++) {
        const int64_t end = position[row] + 1, first = window ? std::max<int64_t>(0, end - window) : 0;
        offsets.resize(end - first);
        scores.resize(end - first);
        for (int64_t at = first, page = first / block_size; at < end; page++) {
          const int64_t block = table[slot[row] * width + page % width];
          const int64_t origin = (block * kv_heads + kv - page) * block_size;
          for (; at < std::min(end, (page + 1) * block_size); at++) offsets[at - first] = (origin + at) * dim;
        }
        for (int64_t head = row * heads + kv * group, left = group; left; head++, left--)
          kernel(q + head * dim, k, v, offsets.data(), end - first, dim, scores.data(), out + head * dim);
      }
  }
}

Tensor attend(Tensor queries, Tensor keys, Tensor values, Tensor tables, Tensor slots, Tensor positions, Tensor,
              int64_t window) {
  STD_TORCH_CHECK(queries.is_contiguous() && slots.is_contiguous() && positions.is_contiguous(),
                  "attend: the inputs must be contiguous");
  Tensor out = empty({queries.size(0), queries.size(1) * queries.size(2)}, dtype_of(queries));
  (is_bfloat(queries) ? attend_all<BFloat> : attend_all<float>)(queries, keys, values, tables, slots, positions,
                                                                window, out);
  return out;
}

// Drawing. Top-k and top-p are both thresholds, found by bisection instead of a sort.

inline uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The highest score such that the scores at or above it weigh at least `target`.
template <class Weight>
float threshold(const float* scores, int64_t count, float target, Weight weight) {
  const auto score_at = [](uint32_t rank) { return bits<float>(rank >> 31 ? rank ^ 1u << 31 : ~rank); };
  uint32_t rank = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float trial = score_at(rank | bit);
    float mass = 0;
#pragma omp simd reduction(+ : mass)
    for (int64_t i = 0; i < count; i++) {
      const float own = weight(i);
      mass += scores[i] >= trial ? own : 0.f;
    }
    if (mass >= target) rank |= bit;
  }
  return rank ? score_at(rank) : -INFINITY;
}

int64_t draw_one(const float* scores, int64_t count, float temperature, float top_k, float top_p, uint64_t key) {
  const float top = largest(scores, count);
  if (temperature == 0) return (std::find(scores, scores + count, top) - scores) % count;
  float floor = top_k < count ? threshold(scores, count, top_k, [](int64_t) { return 1.f; }) : -INFINITY;
  std::vector<float> storage(count);
  float *weights = storage.data(), total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; i++) {
    const float weight = decay((scores[i] - top) / temperature);
    total += weights[i] = scores[i] >= floor ? weight : 0.f;
  }
  if (top_p < 1) floor = threshold(scores, count, top_p * total, [=](int64_t i) { return weights[i]; });
  int64_t winner = 0;
  float best = 0;
  for (int64_t i = 0; i < count; i++) {
    if (scores[i] < floor) continue;
    const float uniform = std::min((float(uint32_t(mix(key + i) >> 32)) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    if (weights[i] <= best * uniform) continue;  // the wait below is never shorter than `uniform`
    const float rate = weights[i] / -std::log1p(-uniform);
    if (rate > best) best = rate, winner = i;
  }
  return winner;
}

Tensor draw(Tensor scores, Tensor knobs, Tensor seeds, Tensor counters) {
  STD_TORCH_CHECK(scores.scalar_type() == ScalarType::Float && scores.is_contiguous() && knobs.is_contiguous() &&
                      seeds.is_contiguous() && counters.is_contiguous(),
                  "draw: the inputs must be contiguous, and the scores float32");
  const int64_t rows = scores.size(0), count = scores.size(1);
  Tensor tokens = empty({rows}, aoti_torch_dtype_int64());
  const float *score = data<float>(scores), *knob = data<float>(knobs);
  const uint64_t *seed = data<uint64_t>(seeds), *counter = data<uint64_t>(counters);
  int64_t* out = data<int64_t>(tokens);
#pragma omp parallel for if (rows > 1)
  for (int64_t r = 0; r < rows; r++)
    out[r] = draw_one(score + r * count, count, knob[3 * r], knob[3 * r + 1], knob[3 * r + 2],
                      mix(mix(seed[r]) + counter[r]));
  return tokens;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) {
  library.impl("linear_cpu", TORCH_BOX(&linear));
  library.impl("attend_cpu", TORCH_BOX(&attend));
  library.impl("draw_cpu", TORCH_BOX(&draw));
}
