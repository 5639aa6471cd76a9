// Products with unquantized weights. A group is one four-byte word for each output of the panel.

#include "formats.h"

namespace {

constexpr int TILE_ROWS = LANES == 16 ? 12 : 6;

// A word is the weight for one input.
struct Float32 {
  typedef float Input;
  static constexpr int PARTS = 1;  // the steps that a word takes, each with one Input of every row
  // The words in one running sum. Short runs keep a float32 product's rounding error as low as in BLAS.
  static constexpr int RUN = 64;
  static Words unpack(Words words, int) { return words; }
  static Floats add(Floats sum, Words weights, float input) { return sum + bits<Floats>(weights) * input; }
};

// A word is the upper halves of the weights for two inputs. The arithmetic is exactly that of Float32.
struct UpperHalves : Float32 {
  static constexpr int PARTS = 2, RUN = Float32::RUN / 2;
  static Words unpack(Words words, int part) { return part ? words & 0xffff0000u : words << 16; }
};

template <class Kind, int ROWS = TILE_ROWS>
void multiply_tile(const Tile& tile) {
  if constexpr (ROWS > 1) {
    if (tile.rows < ROWS) return multiply_tile<Kind, ROWS - 1>(tile);
  }
  constexpr int WIDTH = tile_width(ROWS, 2);
  const int64_t stride = tile.stride;
  Prefetcher prefetcher = tile.prefetcher;
  for (int64_t first = 0; first < tile.groups; first += Kind::RUN) {
    const int64_t run = std::min<int64_t>(Kind::RUN, tile.groups - first);
    for (int column = 0; column < PANEL; column += WIDTH * LANES) {
      const char* words = tile.weights + 4 * (first * PANEL + column);
      const char* inputs = tile.inputs + 4 * Kind::PARTS * first;
      Floats sums[ROWS][WIDTH] = {};
      for (int64_t step = 0; step < run; step++, words += 4 * PANEL) {
        prefetcher.after_reading<WIDTH * sizeof(Words)>();
#pragma GCC unroll 2
        for (int part = 0; part < Kind::PARTS; part++, inputs += 4) {
          Words weights[WIDTH];
#pragma GCC unroll 8
          for (int v = 0; v < WIDTH; v++) weights[v] = Kind::unpack(load<Words>(words + v * sizeof(Words)), part);
#pragma GCC unroll 12
          for (int r = 0; r < ROWS; r++) {
            const auto input = load<typename Kind::Input>(inputs + r * stride);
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

const Format FLOAT32 = {1, 4 * PANEL, 4, TILE_ROWS, nullptr, multiply_tile<Float32>};
const Format UPPER_HALVES = {2, 4 * PANEL, 8, TILE_ROWS, nullptr, multiply_tile<UpperHalves>};

#if defined(__AVX512BF16__)
namespace {

// A word is the bfloat16 weights for two inputs, which are rounded to bfloat16 too and multiplied in one instruction.
struct BFloat16 : Float32 {
  typedef int32_t Input;
  static constexpr int RUN = 2048;
  static Floats add(Floats sum, Words weights, int32_t inputs) {
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(inputs));
  }
};

void round_to_bfloat16(const float* row, int64_t groups, char* prepared) {
  for (int64_t i = 0; i < 2 * groups; i++) store(reinterpret_cast<BFloat*>(prepared) + i, row[i]);
}

}  // namespace

const Format BFLOAT16 = {2, 4 * PANEL, 4, TILE_ROWS, round_to_bfloat16, multiply_tile<BFloat16>};
#else
// Without instructions for bfloat16, there is nothing to gain from rounding the inputs.
const Format BFLOAT16 = UPPER_HALVES;
#endif
