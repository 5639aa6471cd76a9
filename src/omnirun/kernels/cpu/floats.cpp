// Products with unquantized weights.

#include "formats.h"

namespace {

constexpr int TURNS = 4;  // the steps of a group in each stripe

// A word is the weight for one input.
struct Float32 {
  typedef float Input;
  typedef float Operand;  // four bytes of a row's inputs, which multiply a vector of unpacked weights
  static constexpr int GROUP = 16;
  static constexpr int PARTS = 1;  // the products that a word takes, each with one Operand of every row
  // The groups in one running sum. Short runs keep a float32 product's rounding error as low as in BLAS.
  static constexpr int RUN = 4;
  static Words unpack(Words words, int) { return words; }
  static Floats add(Floats sum, Words weights, float input) { return sum + bits<Floats>(weights) * input; }
};

// A word is the upper halves of the weights for two inputs. The arithmetic is exactly that of Float32.
struct UpperHalves : Float32 {
  static constexpr int GROUP = 32, PARTS = 2, RUN = Float32::RUN / 2;
  static Words unpack(Words words, int part) { return part ? words & 0xffff0000u : words << 16; }
};

#if defined(__AVX512BF16__)
// A word is the bfloat16 weights for two inputs, which are rounded to bfloat16 too and multiplied in one instruction.
struct BFloat16 : Float32 {
  typedef BFloat Input;
  typedef int32_t Operand;
  static constexpr int GROUP = 32, RUN = 128;
  static Floats add(Floats sum, Words weights, int32_t inputs) {
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(inputs));
  }
};
#else
// Without instructions for bfloat16, there is nothing to gain from rounding the inputs.
typedef UpperHalves BFloat16;
#endif

template <class Kind>
constexpr int INPUT_BYTES = Kind::GROUP * sizeof(typename Kind::Input);

// With one row of bfloat16, the loop is so short that AMD's own prefetching does better without ours.
template <class Kind>
#if defined(__AVX512BF16__) && defined(__SSE4A__)
constexpr bool LEAVES_FETCHING = std::is_same_v<Kind, BFloat16>;
#else
constexpr bool LEAVES_FETCHING = false;
#endif

template <class Kind>
void copy_inputs(const float* __restrict row, int64_t groups, char* __restrict prepared) {
  auto* to = reinterpret_cast<typename Kind::Input*>(prepared);
  for (int64_t group = 0; group < groups; group++, row += Kind::GROUP, to += MAX_TILE_ROWS * Kind::GROUP)
    convert(row, Kind::GROUP, to);
}

template <class Kind, int ROWS = MAX_TILE_ROWS>
void multiply_tile(const Tile& given) {
  if constexpr (ROWS > 1) {
    if (given.rows < ROWS) return multiply_tile<Kind, ROWS - 1>(given);
  }
  Tile tile = given;  // a copy can stay in registers
  constexpr int WIDTH = tile_width(ROWS, 2);
  for (int64_t first = tile.first; first < tile.end; first += Kind::RUN) {
    const int64_t end = std::min(first + Kind::RUN, tile.end);
    for (int column = 0; column < PANEL; column += WIDTH * LANES) {
      const char* steps = tile.weights + first * TURNS * STEP_BYTES + 4 * column;
      Floats sums[ROWS][WIDTH] = {};
      for (int64_t group = first; group < end; group++) {
        const char* inputs = tile.inputs + group * MAX_TILE_ROWS * INPUT_BYTES<Kind>;
#pragma GCC unroll 1
        for (int turn = 0; turn < TURNS; turn++, steps += STEP_BYTES) {
#pragma GCC unroll 4
          for (int stripe = 0; stripe < STRIPES; stripe++) {
            const char* words = steps + stripe * tile.stripe_stride;
            if (ROWS > 1 || !LEAVES_FETCHING<Kind>) fetch_ahead<WIDTH * sizeof(Words)>(words);
            if (2 * ROWS >= MAX_TILE_ROWS) tile.upcoming.fetch(stripe);
#pragma GCC unroll 2
            for (int part = 0; part < Kind::PARTS; part++, inputs += 4) {
              // This makes the compiler load the words again for each part. It has no registers to keep them in.
              asm volatile("" ::: "memory");
              Words weights[WIDTH];
#pragma GCC unroll 8
              for (int v = 0; v < WIDTH; v++) weights[v] = Kind::unpack(load<Words>(words + v * sizeof(Words)), part);
#pragma GCC unroll 12
              for (int r = 0; r < ROWS; r++) {
                const auto input = load<typename Kind::Operand>(inputs + r * INPUT_BYTES<Kind>);
#pragma GCC unroll 8
                for (int v = 0; v < WIDTH; v++) sums[r][v] = Kind::add(sums[r][v], weights[v], input);
              }
            }
          }
          tile.upcoming.next += tile.upcoming.advance * WIDTH / VECTORS;
        }
      }
#pragma GCC unroll 12
      for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
        for (int v = 0; v < WIDTH; v++) {
          float* total = tile.totals[r] + column + v * LANES;
          store_floats(total, first == tile.first ? sums[r][v] : load_floats(total) + sums[r][v]);
        }
    }
  }
}

template <class Kind>
constexpr Format FORMAT = {Kind::GROUP,   TURNS * STEP_BYTES, 0, INPUT_BYTES<Kind>,
                           MAX_TILE_ROWS, copy_inputs<Kind>,  multiply_tile<Kind>};

}  // namespace

const Format FLOAT32 = FORMAT<Float32>, UPPER_HALVES = FORMAT<UpperHalves>, BFLOAT16 = FORMAT<BFloat16>;
