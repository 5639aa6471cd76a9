// Vectors as wide as the processor's, bfloat16, and a few functions on them.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t BFloat;

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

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

// x * sigmoid(gate), which is SiLU if the two are equal.
inline float times_sigmoid(float x, float gate) {
  const float small = decay(-std::abs(gate));
  return x * (gate < 0 ? small : 1.f) / (1 + small);
}

inline float largest(const float* values, int64_t count) {
  float best = -INFINITY;
#pragma omp simd reduction(max : best)
  for (int64_t i = 0; i < count; i++) best = values[i] > best ? values[i] : best;
  return best;
}
