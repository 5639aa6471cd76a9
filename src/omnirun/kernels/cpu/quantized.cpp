// Products with 8-bit and 4-bit weights, in integer arithmetic. quantized.py gives the layout.

#include "panels.h"

namespace {

template <int BITS>
constexpr int GROUP = 8 * BITS;  // the number of inputs that share a scale

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
#define VNNI
typedef int8_t Level;
#else
// Without VNNI, the instruction that multiplies bytes saturates, so the inputs are kept in 16 bits. Each run of four
// is stored in the order 0, 2, 1, 3.
typedef int16_t Level;
#endif

// One group of one row's inputs, rounded to 8 bits.
template <int BITS>
struct Inputs {
  Level levels[GROUP<BITS>];
  float scale;
  int32_t start;  // cancels the 128 that is added to every weight
};

template <int BITS, class T>
inline void round_inputs(const T* x, Inputs<BITS>& to) {
  float values[GROUP<BITS>];
  int32_t largest = 0, sum = 0;  // compared as bits, so that a NaN wins and reaches the output
  for (int i = 0; i < GROUP<BITS>; i++) largest = std::max(largest, bits<int32_t>(values[i] = widen(x[i])) & INT32_MAX);
  to.scale = std::max(bits<float>(largest), 1e-30f) / 127;
  for (int i = 0; i < GROUP<BITS>; i++) sum += to.levels[i] = int32_t(std::nearbyint(values[i] / to.scale));
  if constexpr (sizeof(Level) == 2)
    for (int i = 0; i < GROUP<BITS>; i += 4) std::swap(to.levels[i + 1], to.levels[i + 2]);
  to.start = -128 * sum;
}

// Adds four products of an unsigned weight byte and a signed input byte to each lane.
inline Ints dot(Ints sum, Words weights, const Level* x) {
#if defined(VNNI) && defined(__AVX512F__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, _mm512_set1_epi32(load<int32_t>(x)));
#elif defined(VNNI)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, _mm256_set1_epi32(load<int32_t>(x)));
#else
  for (int half = 0; half < 2; half++, x += 2) {
    const Words two = weights >> 8 * half & 0x00ff00ff;
#if defined(__AVX512F__)
    sum += (Ints)_mm512_madd_epi16((__m512i)two, _mm512_set1_epi32(load<int32_t>(x)));
#elif defined(__AVX2__)
    sum += (Ints)_mm256_madd_epi16((__m256i)two, _mm256_set1_epi32(load<int32_t>(x)));
#else
    sum += (Ints)(two & 255) * int32_t(x[0]) + (Ints)(two >> 16) * int32_t(x[1]);
#endif
  }
  return sum;
#endif
}

// The 8-bit weights that the low halves of these bytes stand for.
inline Words look_up(Words codes) {
  static constexpr uint8_t LEVELS[16] = {1, 31, 53, 69, 83, 96, 107, 118, 128, 139, 150, 162, 175, 189, 207, 232};
  codes &= 0x0f0f0f0f;
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(LEVELS)), (__m512i)codes);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(LEVELS)), (__m256i)codes);
#else
  uint8_t each[sizeof codes];
  std::memcpy(each, &codes, sizeof codes);
  for (uint8_t& code : each) code = LEVELS[code];
  return load<Words>(each);
#endif
}

template <int BITS, int ROWS>
void multiply_quantized_tile(const Inputs<BITS>* x, const uint32_t* weights, int64_t groups, int64_t rows,
                             Prefetcher prefetcher, Floats (*__restrict totals)[VECTORS]) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return multiply_quantized_tile<BITS, ROWS - 1>(x, weights, groups, rows, prefetcher, totals);
  }
  for (int64_t group = 0; group < groups; group++, x += ROWS) {
    const BFloat* scales = reinterpret_cast<const BFloat*>(weights);
    weights += PANEL / 2;
    if (group % 2) prefetcher.next();
    Ints sums[ROWS][VECTORS];
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++) sums[r][v] = Ints{} + x[r].start;
#pragma GCC unroll 1
    for (int k = 0; k < GROUP<BITS>; k += 32 / BITS, weights += PANEL) {
      prefetcher.next();
#pragma GCC unroll 2
      for (int half = 0; half < 8 / BITS; half++) {
        Words own[VECTORS];
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) {
          own[v] = load<Words>(weights + v * LANES);
          if (BITS == 4) own[v] = look_up(own[v] >> 4 * half);
        }
#pragma GCC unroll 16
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
          for (int v = 0; v < VECTORS; v++)
            sums[r][v] = dot(sums[r][v], own[v], x[r].levels + k + 4 * half);
      }
    }
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++)
        totals[r][v] += __builtin_convertvector(sums[r][v], Floats) * load_floats(scales + v * LANES) * x[r].scale;
  }
}

template <class T, int BITS>
void multiply_quantized(const Tensor& input, const Tensor& weight, const Tensor& output) {
  const int64_t groups = weight.size(1), outputs = output.size(1), panel_words = weight.stride(0) / 4;
  const Tiles tiles{input.size(0)};
  const T* x = data<T>(input);
  const uint32_t* words = data<uint32_t>(weight);
  T* out = data<T>(output);

  const std::unique_ptr<Inputs<BITS>[]> storage(new Inputs<BITS>[tiles.rows * groups]);  // [tiles, groups, rows]
  Inputs<BITS>* rounded = storage.get();
  const auto round_tile = [=](int64_t tile) {
    const int64_t first = tiles.first(tile), size = tiles.size(tile);
    for (int64_t r = 0; r < size; r++)
      for (int64_t group = 0; group < groups; group++)
        round_inputs(x + ((first + r) * groups + group) * GROUP<BITS>, rounded[first * groups + group * size + r]);
  };
  if (tiles.count == 1) {
    round_tile(0);
  } else {
#pragma omp parallel for schedule(static)
    for (int64_t tile = 0; tile < tiles.count; tile++) round_tile(tile);
  }

  for_each_tile(1, tiles, weight, [=](int64_t, int64_t tile, int64_t panel, Prefetcher prefetcher) {
    const int64_t first = tiles.first(tile), size = tiles.size(tile);
    Floats totals[TILE_ROWS][VECTORS];
    std::memset(totals, 0, size * sizeof totals[0]);
    multiply_quantized_tile<BITS, TILE_ROWS>(rounded + first * groups, words + panel * panel_words, groups, size,
                                             prefetcher, totals);
    store_tile(out + first * outputs, outputs, panel, totals, size);
  });
}

Tensor quantized_linear(Tensor x, Tensor weight, int64_t outputs) {
  const bool four = weight.size(2) * weight.size(3) == PANEL * (2 + GROUP<4> / 2);
  STD_TORCH_CHECK(x.dim() == 2 && x.is_contiguous() && (outputs + PANEL - 1) / PANEL == weight.size(0) &&
                      x.size(1) == weight.size(1) * (four ? GROUP<4> : GROUP<8>),
                  "quantized_linear: the input does not fit the weight");
  Tensor out = empty({x.size(0), outputs}, dtype_of(x));
  if (is_bfloat(x))
    (four ? multiply_quantized<BFloat, 4> : multiply_quantized<BFloat, 8>)(x, weight, out);
  else
    (four ? multiply_quantized<float, 4> : multiply_quantized<float, 8>)(x, weight, out);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) { library.impl("quantized_linear_cpu", TORCH_BOX(&quantized_linear)); }
