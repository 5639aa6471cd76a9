// The ways in which a matrix can be stored, and the innermost step of a product with each.
//
// A matrix is cut into panels of PANEL outputs, and a panel is read in steps: one four-byte word for each output.
// The steps are dealt out in turn to STRIPES stripes, which lie far apart in memory. A core reads four such streams
// about a third faster than one. packing.py makes this layout.
//
// The inputs are cut into groups, and the rows of a tile are prepared as [groups, tile_rows]. The inner loop then reads
// them in order, from one pointer.

#pragma once

#include <array>

#include "vectors.h"

constexpr int PANEL = 32, VECTORS = PANEL / LANES, STEP_BYTES = 4 * PANEL, STRIPES = 4;
constexpr int MAX_TILE_ROWS = LANES == 16 ? 12 : 6;
typedef float Totals[MAX_TILE_ROWS][PANEL];

// Fetches what a stripe holds a few steps after these bytes.
template <int BYTES>
inline void fetch_ahead(const char* weights) {
  for (int line = 0; line < BYTES; line += 64) __builtin_prefetch(weights + line + 16 * STEP_BYTES);
}

// Memory that a tile fetches into the L2 cache as it goes, for the tiles that follow it.
struct Upcoming {
  const char* next;  // in the first stripe
  int64_t stride;    // from one stripe to the next
  int64_t advance;   // the bytes of each stripe to fetch in one turn through the stripes: a cache line at most

  // Fetches nothing new. A line of the weights, fetched again and again, would upset the processor's own prefetching.
  static Upcoming none(const char* cached) { return {cached, 0, 0}; }

  void fetch(int stripe) const { __builtin_prefetch(next + stripe * stride, 0, 2); }
};

// A few rows of inputs and one panel of weights: so little that the sums stay in registers.
struct Tile {
  const char* inputs;  // as `Format::prepare` left them
  int64_t rows;
  const char* weights;     // the panel's start in the first stripe
  int64_t stripe_stride;   // in bytes
  int64_t first, end;      // the groups to multiply
  float (*totals)[PANEL];  // takes the result for each row
  Upcoming upcoming;
};

// How many of a panel's vectors a tile works on at once. Each needs a register for its weights, and one for each row.
constexpr int tile_width(int rows, int other_registers) {
  int width = VECTORS;
  while ((rows + 1) * width + other_registers > REGISTERS) width /= 2;
  return width;
}

struct Format {
  int64_t group;         // the inputs in a group. A row is padded with zeros to whole groups.
  int64_t weight_bytes;  // of one group of a panel, in one stripe
  int64_t scale_bytes;   // of one group of a panel. They are dealt out too, and come before every fourth group.
  int64_t input_bytes;   // of one group of a prepared row
  int64_t tile_rows;     // the most rows in a tile
  // Converts a row of inputs to what `multiply` reads. `prepared` is the row's place in its tile's first group.
  void (*prepare)(const float* row, int64_t groups, char* prepared);
  void (*multiply)(const Tile& tile);

  // What so many groups of a panel take in one stripe.
  int64_t stripe_bytes(int64_t groups) const {
    return groups * weight_bytes + divide_up(groups, STRIPES) * scale_bytes;
  }
  // What so many groups of a tile's prepared rows take.
  int64_t tile_bytes(int64_t groups) const { return groups * tile_rows * input_bytes; }
};

extern const Format FLOAT32, UPPER_HALVES, BFLOAT16, INT16, INT8, INT4;

// In the order of `Format` in packing.py.
inline const std::array FORMATS = {&FLOAT32, &UPPER_HALVES, &BFLOAT16, &INT8, &INT4, &INT16};
