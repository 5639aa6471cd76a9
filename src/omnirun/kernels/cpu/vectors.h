// Vectors as wide as the processor's, bfloat16, and a few functions on them.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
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
#if defined(__AVX512BF16__)
  const auto halves = _mm512_cvtneps_pbh(x);
#else
  const Words words = bits<Words>(x), rounded = (words + 0x7fff + (words >> 16 & 1)) >> 16;
  const Halves halves = __builtin_convertvector(x != x ? Words{} + 0x7fc0 : rounded, Halves);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

template <class T>
[[gnu::noinline]] Floats load_some(const T* from, int64_t count) {
  T values[LANES] = {};
  std::copy_n(from, count, values);
  return load_floats(values);
}

template <class T>
[[gnu::noinline]] void store_some(T* to, Floats x, int64_t count) {
  T values[LANES];
  store_floats(values, x);
  std::copy_n(values, count, to);
}

// Calls `step(i, read, write)` for each vector of `count` values, where i is the index of its first value.
// `read(from)` and `write(to, vector)` take floats or BFloats. They stop at the last value, and zeros fill the vector.
template <class Step>
[[gnu::always_inline]] inline void for_each_vector(int64_t count, Step step) {
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES)
    step(i, [](const auto* from) { return load_floats(from); }, [](auto* to, Floats x) { store_floats(to, x); });
  if (const int64_t rest = count - i; rest > 0)
    step(i, [=](const auto* from) { return load_some(from, rest); },
         [=](auto* to, Floats x) { store_some(to, x, rest); });
}

template <class From, class To>
inline void convert(const From* from, int64_t count, To* to) {
  for_each_vector(count, [=](int64_t i, auto read, auto write) { write(to + i, read(from + i)); });
}

// A vector whose lane i is lane `source(i)` of `a` and `b` side by side. Compilers turn this into one permutation.
template <class Vector, class Source>
inline Vector shuffle(Vector a, Vector b, Source source) {
  return [=]<int... I>(std::integer_sequence<int, I...>) {
    return Vector{(source(I) < LANES ? a : b)[source(I) % LANES]...};
  }(std::make_integer_sequence<int, LANES>());
}

inline Ints lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Ints{I...};
  }(std::make_integer_sequence<int, LANES>());
}

// Combines all the lanes of `x` with `op`.
template <int DISTANCE = LANES / 2, class Vector, class Op>
inline auto across_lanes(Vector x, Op op) {
  if constexpr (DISTANCE == 0)
    return x[0];
  else
    return across_lanes<DISTANCE / 2>(op(x, shuffle(x, x, [](int i) { return i ^ DISTANCE; })), op);
}

// Transposes LANES vectors, by swapping ever smaller squares across the diagonal.
template <int SIDE = LANES / 2>
[[gnu::always_inline]] inline void transpose(Words* rows) {
#pragma GCC unroll 16
  for (int r = 0; r < LANES; r++) {
    if (r & SIDE) continue;
    const Words a = rows[r], b = rows[r + SIDE];
    rows[r] = shuffle(a, b, [](int i) { return i & SIDE ? LANES + i - SIDE : i; });
    rows[r + SIDE] = shuffle(a, b, [](int i) { return i & SIDE ? LANES + i : i + SIDE; });
  }
  if constexpr (SIDE > 1) transpose<SIDE / 2>(rows);
}

constexpr auto greater = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto plus = [](auto a, auto b) { return a + b; };

// Adding this rounds a float to a whole number, which the sum has in its low bits.
constexpr float ROUNDER = 0x1.8p23f;

// exp(x) for x <= 0, to about one unit in the last place. It takes a vector, or a float in a loop that is vectorized.
// A result that will be rounded to bfloat16 needs only half the terms.
template <class Result = float, class X>
inline X decay(X x) {
  typedef std::conditional_t<sizeof(X) == sizeof(float), uint32_t, Words> Bits;
  const X shifted = x * 1.44269504f + ROUNDER, twos = shifted - ROUNDER;
  X series;
  if constexpr (std::is_same_v<Result, BFloat>) {
    const X r = x - twos * 0.693147181f;
    series = 1 + r * (1 + r * (0.503941f + r * (1.f / 6)));  // the odd factor makes up for the missing terms
  } else {
    const X r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    const X high = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * high)));
  }
  return x > -87.f ? bits<X>(bits<Bits>(series) + (bits<Bits>(shifted) << 23)) : X{};
}

// x * sigmoid(gate), which is SiLU if the two are equal.
template <class X>
inline X times_sigmoid(X x, X gate) {
  const X small = decay(gate < 0 ? gate : -gate);
  return (gate < 0 ? x * small : x) / (1 + small);
}

// GELU's approximation by tanh, in which (1 + tanh(u)) / 2 is sigmoid(2u).
template <class X>
inline X tanh_gelu(X x) {
  return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
}

// GELU itself. The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, which is right to 1e-7.
inline Floats erf_gelu(Floats x) {
  const Floats t = 1 / (1 + 0.231641889f * greater(x, -x));
  const Floats series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const Floats tail = 0.5f * t * series * decay(-0.5f * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}
