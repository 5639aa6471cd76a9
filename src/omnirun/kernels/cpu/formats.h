// The ways in which a matrix can be stored, and the innermost step of a product with each.
//
// A matrix is cut into panels of PANEL outputs, and a panel is read in steps: one four-byte word for each output.
// The steps are dealt out in turn to STRIPES stripes, which lie far apart in memory. A core reads four such streams
// about a third faster than one. packing.py makes this layout.

#pragma once

#include <array>

#include "vectors.h"

constexpr int PANEL = 32, VECTORS = PANEL / LANES, STEP_BYTES = 4 * PANEL, STRIPES = 4;

// Fetches what a stripe holds a few steps after these bytes.
template <int BYTES>
inline void fetch_ahead(const char* weights) {
  for (int line = 0; line < BYTES; line += 64) __builtin_prefetch(weights + line + 4 * STEP_BYTES);
}

// A few rows of inputs and one panel of weights: so little that the sums stay in registers.
struct Tile {
  const char* inputs;  // as `Format::prepare` left them
  int64_t stride;      // the bytes from one row of inputs to the next
  int64_t rows;
  const char* weights;    // in the first stripe
  int64_t stripe_stride;  // in bytes
  int64_t groups;
  float (*totals)[PANEL];  // for each row; the products are added to these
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
  // Converts a row of inputs to what `multiply` reads. It is null if that is float32.
  void (*prepare)(const float* row, int64_t groups, char* prepared);
  void (*multiply)(const Tile& tile);
};

extern const Format FLOAT32, UPPER_HALVES, BFLOAT16, INT8, INT4;

// In the order of `Format` in packing.py.
inline const std::array FORMATS = {&FLOAT32, &UPPER_HALVES, &BFLOAT16, &INT8, &INT4};
