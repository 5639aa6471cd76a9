// The ways in which a matrix can be stored, and the innermost step of a product with each.
//
// A matrix is stored as panels of PANEL outputs. A panel is a series of groups of inputs, in the order they are read.

#pragma once

#include <array>

#include "vectors.h"

constexpr int PANEL = 32, VECTORS = PANEL / LANES;

// Fetches weights ahead of their use, at a pace that follows the reading.
struct Prefetcher {
  const char* at;
  int64_t pace;  // the bytes to advance for every 32 that are read

  template <int BYTES>
  void after_reading() {
    for (int line = 0; line < BYTES; line += 64) __builtin_prefetch(at + line, 0, 2);
    at += pace * (BYTES / 32);
  }
};

// A few rows of inputs and one panel of weights: so little that the sums stay in registers.
struct Tile {
  const char* inputs;  // as `Format::prepare` left them
  int64_t stride;      // the bytes from one row of inputs to the next
  int64_t rows;
  const char* weights;
  int64_t groups;
  float (*totals)[PANEL];  // for each row; the products are added to these
  Prefetcher prefetcher;
};

// How many of a panel's vectors a tile works on at once. Each needs a register for its weights, and one for each row.
constexpr int tile_width(int rows, int other_registers) {
  int width = VECTORS;
  while ((rows + 1) * width + other_registers > REGISTERS) width /= 2;
  return width;
}

struct Format {
  int64_t group;         // the inputs in a group. A row is padded with zeros to whole groups.
  int64_t weight_bytes;  // of one group of a panel
  int64_t input_bytes;   // of one group of a prepared row
  int64_t tile_rows;     // the most rows in a tile
  // Converts a row of inputs to what `multiply` reads. It is null if that is float32.
  void (*prepare)(const float* row, int64_t groups, char* prepared);
  void (*multiply)(const Tile& tile);
};

extern const Format FLOAT32, UPPER_HALVES, BFLOAT16, INT8, INT4;

// In the order of `Format` in packing.py.
inline const std::array FORMATS = {&FLOAT32, &UPPER_HALVES, &BFLOAT16, &INT8, &INT4};
