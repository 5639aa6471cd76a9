// Products with 16-bit, 8-bit and 4-bit weights, in integer arithmetic. quantized.py describes the rounding.

// GCC would reorder the integer sums of an unrolled loop, and then run out of registers.
#if !defined(__clang__)
#pragma GCC optimize("no-tree-reassoc", "no-tree-ter")
#endif

#include "formats.h"

namespace {

// Whether one instruction adds four products of bytes to a lane, without saturating.
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)) || defined(__ARM_FEATURE_DOTPROD)
#define BYTE_DOT_PRODUCT
#endif

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(4 * LANES)));

// One instruction, by its name for 256 bits or for 512.
#if defined(__AVX512F__)
#define X86(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif defined(__AVX2__)
#define X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#endif

// Four bytes of inputs, in every lane.
inline Ints repeat(const void* inputs) { return Ints{} + load<int32_t>(inputs); }

// Adds four products of a weight and a signed input byte to each lane. x86 reads the weights as unsigned bytes, and
// ARM as signed ones.
inline Ints dot_bytes(Ints sum, Words weights, const int8_t* inputs) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)repeat(inputs));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)repeat(inputs));
#elif defined(BYTE_DOT_PRODUCT)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)repeat(inputs));
#else
  for (int i = 0; i < 4; i++) sum += (Ints)(weights >> 8 * i & 255) * int32_t(inputs[i]);
  return sum;
#endif
}

// Adds two products of a 16-bit weight and a 16-bit input to each lane.
inline Ints dot_shorts(Ints sum, Words weights, const int16_t* inputs) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)weights, (__m512i)repeat(inputs));
#elif defined(X86) && defined(BYTE_DOT_PRODUCT)
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)repeat(inputs));
#elif defined(X86)
  return sum + (Ints)X86(madd_epi16, weights, repeat(inputs));
#else
  return sum + ((Ints)(weights << 16) >> 16) * int32_t(inputs[0]) + ((Ints)weights >> 16) * int32_t(inputs[1]);
#endif
}

// Each of the structs below reads one word of weights for each output. `unpack` turns it into PARTS vectors, and `add`
// adds the products of those with STEP inputs. An unpacked weight is its value plus OFFSET.
//
// A run of RUN groups shares a scale and one integer sum. `scale_of` gives that scale for some inputs, which are then
// rounded to Levels. It passes on a NaN.

struct Int16 {
  typedef int16_t Level;
  static constexpr int GROUP = 32, RUN = 3, STEP = 2, PARTS = 1, OFFSET = 0, TILE_ROWS = MAX_TILE_ROWS;
  // The weights of a run have this Euclidean length too. By the Cauchy-Schwarz inequality, no sum overflows.
  static constexpr float LENGTH = 32760;
  static float scale_of(const float* inputs, int64_t count) {
    Floats squares = Floats{} + 1e-37f;
    for (int64_t i = 0; i < count; i += LANES) squares += load_floats(inputs + i) * load_floats(inputs + i);
    return std::sqrt(across_lanes(squares, plus)) * (1 / LENGTH);
  }
  static void unpack(Words words, Words* parts) { parts[0] = words; }
  static Ints add(Ints sum, const Words* parts, const int16_t* inputs) { return dot_shorts(sum, parts[0], inputs); }
};

struct ByteInputs {
  typedef int8_t Level;
  static constexpr int RUN = 1;
  static float scale_of(const float* inputs, int64_t count) {
    Ints largest = Ints{} + bits<int32_t>(1e-30f);  // compared as bits, so that a NaN wins
    for (int64_t i = 0; i < count; i += LANES) largest = greater(largest, load<Ints>(inputs + i) & INT32_MAX);
    return bits<float>(across_lanes(largest, greater)) / 127;
  }
};

#if defined(X86) && !defined(BYTE_DOT_PRODUCT)
// The older instruction that multiplies bytes adds pairs of products in 16 bits. Those fit only if the unsigned byte
// is the weight's magnitude, so the weight's sign moves to the input.
struct Int8 : ByteInputs {
  static constexpr int GROUP = 64, STEP = 4, PARTS = 2, OFFSET = 0, TILE_ROWS = LANES == 16 ? 8 : 4;
  static void unpack(Words words, Words* parts) {
    const Bytes weights = (Bytes)(words ^ 0x80808080u);
    parts[0] = (Words)weights;
    parts[1] = (Words)(weights < 0 ? -weights : weights);
  }
  static Ints add(Ints sum, const Words* parts, const int8_t* inputs) {
    const Bytes own = (Bytes)repeat(inputs);
#if defined(__AVX512F__)
    const Bytes with_signs = (Bytes)parts[0] < 0 ? -own : own;
#else
    const Bytes with_signs = (Bytes)X86(sign_epi8, own, parts[0]);
#endif
    return sum + (Ints)X86(madd_epi16, X86(maddubs_epi16, parts[1], with_signs), Shorts{} + 1);
  }
};
#else
struct Int8 : ByteInputs {
  static constexpr int GROUP = 64, STEP = 4, PARTS = 1, TILE_ROWS = MAX_TILE_ROWS;
#if defined(__ARM_FEATURE_DOTPROD)
  static constexpr int OFFSET = 0;
#else
  static constexpr int OFFSET = 128;
#endif
  static void unpack(Words words, Words* parts) { parts[0] = OFFSET ? words : words ^ 0x80808080u; }
  static Ints add(Ints sum, const Words* parts, const int8_t* inputs) { return dot_bytes(sum, parts[0], inputs); }
};
#endif

struct Int4 : ByteInputs {
  static constexpr int GROUP = 32, STEP = 8, PARTS = 2, OFFSET = 35, TILE_ROWS = LANES == 16 ? 8 : 4;
  // None is above 64, so that four products with an input of up to 127 still fit in 16 bits.
  static constexpr uint8_t LEVELS[16] = {0, 8, 14, 19, 23, 26, 29, 32, 35, 38, 41, 44, 48, 52, 57, 64};

  // The weights that the low halves of these bytes stand for.
  static Words look_up(Words codes) {
    codes &= 0x0f0f0f0f;
#if defined(__AVX512F__)
    return (Words)X86(shuffle_epi8, _mm512_broadcast_i32x4(load<__m128i>(LEVELS)), codes);
#elif defined(__AVX2__)
    return (Words)X86(shuffle_epi8, _mm256_broadcastsi128_si256(load<__m128i>(LEVELS)), codes);
#elif defined(__aarch64__)
    return (Words)vqtbl1q_u8(vld1q_u8(LEVELS), (uint8x16_t)codes);
#else
    auto bytes = bits<std::array<uint8_t, sizeof codes>>(codes);
    for (uint8_t& code : bytes) code = LEVELS[code];
    return bits<Words>(bytes);
#endif
  }
  static void unpack(Words words, Words* parts) {
    parts[0] = look_up(words);
    parts[1] = look_up(words >> 4);
  }
  static Ints add(Ints sum, const Words* parts, const int8_t* inputs) {
#if defined(X86) && !defined(BYTE_DOT_PRODUCT)
    const Shorts first = (Shorts)X86(maddubs_epi16, parts[0], repeat(inputs));
    const Shorts second = (Shorts)X86(maddubs_epi16, parts[1], repeat(inputs + 4));
    return sum + (Ints)X86(madd_epi16, first + second, Shorts{} + 1);
#else
    return dot_bytes(dot_bytes(sum, parts[0], inputs), parts[1], inputs + 4);
#endif
  }
};

// One group of one row's inputs.
template <class Kind>
struct Rounded {
  typename Kind::Level levels[Kind::GROUP];
  float scale;
  int32_t start;  // what a sum starts from, to cancel the weights' OFFSET
};

template <class Kind>
void round_inputs(const float* __restrict row, int64_t groups, char* __restrict prepared) {
  typedef typename Kind::Level Levels __attribute__((vector_size(LANES * sizeof(typename Kind::Level))));
  auto* to = reinterpret_cast<Rounded<Kind>*>(prepared);
  for (int64_t first = 0; first < groups; first += Kind::RUN) {
    const int64_t count = std::min<int64_t>(Kind::RUN, groups - first);
    const float scale = Kind::scale_of(row, count * Kind::GROUP), inverse = 1 / scale;
    for (int64_t group = 0; group < count; group++, row += Kind::GROUP, to += Kind::TILE_ROWS) {
      Ints sum = {};
      for (int i = 0; i < Kind::GROUP; i += LANES) {
        // Bytes are divided, since a product would round some ties differently from the plain definition.
        const Floats value = load_floats(row + i);
        const Floats scaled = sizeof(typename Kind::Level) == 1 ? value / scale : value * inverse;
        const Ints rounded = bits<Ints>(scaled + ROUNDER) - bits<int32_t>(ROUNDER);
        const Levels levels = __builtin_convertvector(rounded, Levels);
        std::memcpy(to->levels + i, &levels, sizeof levels);
        sum += rounded;
      }
      to->scale = scale;
      if (Kind::OFFSET) to->start = -Kind::OFFSET * across_lanes(sum, plus);
    }
  }
}

constexpr int SCALE_BYTES = PANEL * sizeof(BFloat);
template <class Kind>
constexpr int WEIGHT_BYTES = Kind::GROUP / Kind::STEP / STRIPES * STEP_BYTES;

// Where one group of a tile lies. Before every STRIPES groups of weights, each stripe has the scales of one of them.
template <class Kind>
struct Group {
  const Rounded<Kind>* inputs;  // [rows]
  const char *scales, *steps;

  Group(const Tile& tile, uint64_t number) {
    const char* round = tile.weights + number / STRIPES * (SCALE_BYTES + STRIPES * WEIGHT_BYTES<Kind>);
    inputs = reinterpret_cast<const Rounded<Kind>*>(tile.inputs) + number * Kind::TILE_ROWS;
    scales = round + number % STRIPES * tile.stripe_stride;
    steps = round + SCALE_BYTES + number % STRIPES * WEIGHT_BYTES<Kind>;
  }
};

// Adds a group's products to the sums of WIDTH vectors of outputs, from `column` on.
template <class Kind, int ROWS, int WIDTH>
[[gnu::always_inline]] inline void add_group(Tile& tile, Group<Kind> group, int column, Ints (&sums)[ROWS][WIDTH]) {
  fetch_ahead<SCALE_BYTES>(group.scales);
  constexpr int ROW_LEVELS = sizeof(Rounded<Kind>) / sizeof(typename Kind::Level);  // from one row to the next
  const typename Kind::Level* levels = group.inputs->levels;
#pragma GCC unroll 1
  for (int turn = 0; turn < WEIGHT_BYTES<Kind> / STEP_BYTES; turn++) {
#pragma GCC unroll 4
    for (int stripe = 0; stripe < STRIPES; stripe++, levels += Kind::STEP) {
      const char* words = group.steps + stripe * tile.stripe_stride + turn * STEP_BYTES + 4 * column;
      fetch_ahead<WIDTH * sizeof(Words)>(words);
      if (2 * ROWS >= Kind::TILE_ROWS) tile.upcoming.fetch(stripe);
      // The compiler would load the next steps early and keep a pointer for each row, and so run out of registers.
      asm volatile("" : "+r"(levels) : : "memory");
      Words parts[WIDTH][Kind::PARTS];
#pragma GCC unroll 8
      for (int v = 0; v < WIDTH; v++) Kind::unpack(load<Words>(words + v * sizeof(Words)), parts[v]);
#pragma GCC unroll 12
      for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
        for (int v = 0; v < WIDTH; v++) sums[r][v] = Kind::add(sums[r][v], parts[v], levels + r * ROW_LEVELS);
    }
    tile.upcoming.next += tile.upcoming.advance * WIDTH / VECTORS;
  }
}

template <class Kind, int ROWS = Kind::TILE_ROWS>
void multiply_tile(const Tile& given) {
  if constexpr (ROWS > 1) {
    if (given.rows < ROWS) return multiply_tile<Kind, ROWS - 1>(given);
  }
  Tile tile = given;  // a copy can stay in registers
  constexpr int WIDTH = tile_width(ROWS + Kind::PARTS - 1, 2 * Kind::PARTS);
  alignas(64) static constexpr Totals ZEROS = {};
  for (int64_t first = tile.first, end; first < tile.end; first = end) {
    end = Kind::RUN == 1 ? first + 1 : std::min(first + Kind::RUN - first % Kind::RUN, tile.end);
    const Group<Kind> head(tile, first);
    const auto* earlier = first == tile.first ? ZEROS : tile.totals;
#pragma GCC unroll 1
    for (int column = 0; column < PANEL; column += WIDTH * LANES) {
      Ints sums[ROWS][WIDTH];
#pragma GCC unroll 12
      for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
        for (int v = 0; v < WIDTH; v++) sums[r][v] = Ints{} + (Kind::OFFSET ? head.inputs[r].start : 0);
#pragma GCC unroll 1
      for (int64_t group = first; group < end; group++) add_group(tile, Group<Kind>(tile, group), column, sums);
#pragma GCC unroll 8
      for (int v = 0; v < WIDTH; v++) {
        const Floats weight_scales = load_floats(reinterpret_cast<const BFloat*>(head.scales) + column + v * LANES);
#pragma GCC unroll 12
        for (int r = 0; r < ROWS; r++) {
          const int at = column + v * LANES;
          const Floats scaled = __builtin_convertvector(sums[r][v], Floats) * weight_scales;
          store_floats(tile.totals[r] + at, load_floats(earlier[r] + at) + scaled * head.inputs[r].scale);
        }
      }
    }
  }
}

template <class Kind>
constexpr Format FORMAT = {Kind::GROUP,     WEIGHT_BYTES<Kind>, SCALE_BYTES,        sizeof(Rounded<Kind>),
                           Kind::TILE_ROWS, round_inputs<Kind>, multiply_tile<Kind>};

}  // namespace

const Format INT16 = FORMAT<Int16>, INT8 = FORMAT<Int8>, INT4 = FORMAT<Int4>;
