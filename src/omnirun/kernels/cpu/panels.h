// Splits a matrix product into tiles of input rows and panels of outputs. A weight is stored as panels of PANEL
// outputs, each in the order that it is read.

#pragma once

#include "common.h"

constexpr int PANEL = 32, VECTORS = PANEL / LANES;
constexpr int64_t BLOCK_TILES = 8;  // tiles in a block; a block's inputs stay in the L2 cache for all the panels

// Divides the rows into tiles of nearly equal size. One tile's sums fit in registers.
struct Tiles {
  int64_t rows, count = (rows + TILE_ROWS - 1) / TILE_ROWS;
  int64_t first(int64_t tile) const { return tile * rows / count; }
  int64_t size(int64_t tile) const { return first(tile + 1) - first(tile); }
};

// Fetches weights ahead of their use. `next` is called once for every 128 bytes that a tile reads.
struct Prefetcher {
  const char* at;
  int64_t step;
  void next() {
    __builtin_prefetch(at, 0, 2);
    __builtin_prefetch(at + 64, 0, 2);
    at += step;
  }
};

// Calls multiply(sequence, tile, panel, prefetcher) for every piece of the product, on all threads.
template <class Multiply>
void for_each_tile(int64_t sequences, Tiles tiles, const Tensor& weight, Multiply multiply) {
  const int64_t panels = weight.size(0), panel_bytes = weight.stride(0) * weight.element_size();
  const int64_t blocks = (tiles.count + BLOCK_TILES - 1) / BLOCK_TILES;
  const char* bytes = data<char>(weight);
  share_out(sequences * blocks * panels, [=](int64_t job) {
    const int64_t panel = job % panels, block = job / panels % blocks, sequence = job / panels / blocks;
    const int64_t first = block * tiles.count / blocks, count = (block + 1) * tiles.count / blocks - first;
    // Several tiles share the fetching of the next panel, so that memory is busy during all their arithmetic.
    const char* ahead = bytes + panel * panel_bytes + (count == 1 ? 4096 : panel_bytes);
    for (int64_t tile = 0; tile < count; tile++)
      multiply(sequence, first + tile, panel, Prefetcher{ahead + tile * panel_bytes / count, (127 + count) / count});
  });
}

template <class T>
inline void store_tile(T* out, int64_t outputs, int64_t panel, const Floats (*totals)[VECTORS], int64_t rows) {
  out += panel * PANEL;
  for (int64_t r = 0; r < rows; r++, out += outputs) {
    T whole[PANEL];
    for (int v = 0; v < VECTORS; v++) store_floats(whole + v * LANES, totals[r][v]);
    if (const int64_t left = outputs - panel * PANEL; left < PANEL)
      std::memcpy(out, whole, left * sizeof(T));
    else
      std::memcpy(out, whole, sizeof whole);
  }
}
