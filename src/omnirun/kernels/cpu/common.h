// What the ops share: vectors as wide as the processor's, bfloat16, and tensors.
//
// Each .cpp file here is the CPU version of an op whose PyTorch definition lies in the folder above. Each output row
// is summed in an order that ignores the other rows and the number of threads, so a batch never changes a result.

#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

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
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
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

inline Floats load_floats(const float* from) { return load<Floats>(from); }
inline Floats load_floats(const BFloat* from) {
#if defined(__AVX512F__)  // GCC would widen each half of the vector by itself
  return bits<Floats>((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#else
  return bits<Floats>(__builtin_convertvector(load<Halves>(from), Words) << 16);
#endif
}

inline void store_floats(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline void store_floats(BFloat* to, Floats x) {
  const Words words = bits<Words>(x), rounded = (words + 0x7fff + (words >> 16 & 1)) >> 16;
  const Halves halves = __builtin_convertvector(x != x ? Words{} + 0x7fc0 : rounded, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

inline bool is_bfloat(const Tensor& tensor) { return tensor.scalar_type() == ScalarType::BFloat16; }

inline Tensor empty(std::vector<int64_t> sizes, int32_t dtype) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size() - 1; i > 0; i--) strides[i - 1] = strides[i] * sizes[i];
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

inline int32_t dtype_of(const Tensor& tensor) {
  return is_bfloat(tensor) ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float32();
}

// exp(x) for x <= 0, to about one unit in the last place, in a form that compilers vectorize.
inline float decay(float x) {
  const float clamped = x > -87.f ? x : -87.f;
  const float shifted = clamped * 1.44269504f + 12582912.f;  // 1.5 * 2^23 leaves the rounded value in the low bits
  const float twos = shifted - 12582912.f;
  const float r = clamped - twos * 0.693359375f + twos * 2.12194440e-4f;
  const float series =
      1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))))));
  return x > -87.f ? series * bits<float>((bits<uint32_t>(shifted) + 127) << 23) : 0.f;
}

inline float largest(const float* values, int64_t count) {
  float best = -INFINITY;
#pragma omp simd reduction(max : best)
  for (int64_t i = 0; i < count; i++) best = values[i] > best ? values[i] : best;
  return best;
}

// Runs jobs 0 to count - 1 in parallel. Each thread works through its own range of jobs in order. It then takes jobs
// from the next thread's range, since cores differ in speed.
template <class Run>
void share_out(int64_t count, Run run) {
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int64_t threads = std::clamp<int64_t>(count, 1, omp_get_max_threads());
  std::vector<Range> ranges(threads);
  for (int64_t i = 0; i < threads; i++) ranges[i].next = i * count / threads, ranges[i].end = (i + 1) * count / threads;
#pragma omp parallel
  {
    const int64_t team = omp_get_num_threads(), own = omp_get_thread_num();
    for (int64_t i = own; i < own + (team < threads ? threads : 2); i++)
      for (int64_t job; (job = ranges[i % threads].next++) < ranges[i % threads].end;) run(job);
  }
}
