// Products with unquantized weights. A group is one step from each stripe.

#include "formats.h"

namespace {

constexpr int TILE_ROWS = LANES == 16 ? 12 : 6;

// A word is the weight for one input.
struct Float32 {
  typedef float Input;
  static constexpr int PARTS = 1;  // the products that a word takes, each with one Input of every row
  // The groups in one running sum. Short runs keep a float32 product's rounding error as low as in BLAS.
  static constexpr int RUN = 16;
  static Words unpack(Words words, int) { return words; }
  static Floats add(Floats sum, Words weights, float input) { return sum + bits<Floats>(weights) * input; }
};

// A word is the upper halves of the weights for two inputs. The arithmetic is exactly that of Float32.
struct UpperHalves : Float32 {
  static constexpr int PARTS = 2, RUN = Float32::RUN / 2;
  static Words unpack(Words words, int part) { return part ? words & 0xffff0000u : words << 16; }
};

template <class Kind, int ROWS = TILE_ROWS>
void multiply_tile(const Tile& given) {
  if constexpr (ROWS > 1) {
    if (given.rows < ROWS) return multiply_tile<Kind, ROWS - 1>(given);
  }
  const Tile tile = given;  // a copy can stay in registers
  constexpr int WIDTH = tile_width(ROWS, 2);
  for (int64_t first = 0; first < tile.groups; first += Kind::RUN) {
    const int64_t end = std::min(first + Kind::RUN, tile.groups);
    for (int column = 0; column < PANEL; column += WIDTH * LANES) {
      const char* inputs = tile.inputs + 4 * STRIPES * Kind::PARTS * first;
      Floats sums[ROWS][WIDTH] = {};
      for (int64_t group = first; group < end; group++)
#pragma GCC unroll 4
        for (int stripe = 0; stripe < STRIPES; stripe++) {
          const char* words = tile.weights + stripe * tile.stripe_stride + group * STEP_BYTES + 4 * column;
          fetch_ahead<WIDTH * sizeof(Words)>(words);
#pragma GCC unroll 2
          for (int part = 0; part < Kind::PARTS; part++, inputs += 4) {
            // This makes the compiler load the words again for each part. It has no registers to keep them in.
            asm volatile("" ::: "memory");
            Words weights[WIDTH];
#pragma GCC unroll 8
            for (int v = 0; v < WIDTH; v++) weights[v] = Kind::unpack(load<Words>(words + v * sizeof(Words)), part);
#pragma GCC unroll 12
            for (int r = 0; r < ROWS; r++) {
              const auto input = load<typename Kind::Input>(inputs + r * tile.stride);
#pragma GCC unroll 8
              for (int v = 0; v < WIDTH; v++) sums[r][v] = Kind::add(sums[r][v], weights[v], input);
            }
          }
        }
#pragma GCC unroll 12
      for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
        for (int v = 0; v < WIDTH; v++) {
          float* total = tile.totals[r] + column + v * LANES;
          store_floats(total, load_floats(total) + sums[r][v]);
        }
    }
  }
}

}  // namespace

const Format FLOAT32 = {4, STEP_BYTES, 0, 16, TILE_ROWS, nullptr, multiply_tile<Float32>};
const Format UPPER_HALVES = {8, STEP_BYTES, 0, 32, TILE_ROWS, nullptr, multiply_tile<UpperHalves>};

#if defined(__AVX512BF16__)
namespace {

// A word is the bfloat16 weights for two inputs, which are rounded to bfloat16 too and multiplied in one instruction.
struct BFloat16 : Float32 {
  typedef int32_t Input;
  static constexpr int RUN = 512;
  static Floats add(Floats sum, Words weights, int32_t inputs) {
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(inputs));
  }
};

void round_to_bfloat16(const float* row, int64_t groups, char* prepared) {
  for (int64_t i = 0; i < 8 * groups; i++) store(reinterpret_cast<BFloat*>(prepared) + i, row[i]);
}

}  // namespace

const Format BFLOAT16 = {8, STEP_BYTES, 0, 16, TILE_ROWS, round_to_bfloat16, multiply_tile<BFloat16>};
#else
// Without instructions for bfloat16, there is nothing to gain from rounding the inputs.
const Format BFLOAT16 = UPPER_HALVES;
#endif
