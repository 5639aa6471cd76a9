// The one matrix product that all ops use. Its caller says where each row of inputs comes from and where the outputs
// go, so whatever comes before and after a product is fused with it.

#pragma once

#include "formats.h"
#include "team.h"

constexpr int64_t BLOCK_ROWS = 96;  // the rows that share one read of a panel from memory
constexpr int64_t MAX_SLICES = 10;

struct Matrix {
  const char* weights;
  const Format* format;
  int64_t outputs, inputs;
  int64_t stripe_stride = panels() * panel_bytes();
  int64_t slices = 1;  // The inputs are cut into this many equal slices, and each slice gets sums of its own.

  int64_t panels() const { return divide_up(outputs, PANEL); }
  int64_t groups() const { return divide_up(inputs, format->group); }
  int64_t panel_bytes() const {  // in one stripe
    return groups() * format->weight_bytes + divide_up(groups(), STRIPES) * format->scale_bytes;
  }
  // Prepared rows lie an odd number of cache lines apart, so that they do not push each other out of the L1 cache.
  int64_t row_stride() const { return (divide_up(groups() * format->input_bytes, 64) | 1) * 64; }
  // What `multiply` needs of the team's scratch memory.
  int64_t scratch_bytes(int64_t rows) const { return std::min(rows, BLOCK_ROWS * omp_get_max_threads()) * row_stride(); }
};

// A row's sums for one panel.
struct Sums {
  int64_t first_output, count;
  float* values;         // PANEL of them, of which the first `count` are real outputs
  int64_t slice_stride;  // the floats from these to the next slice's
};

// Multiplies a block of prepared rows by one panel. `totals` is [slices, rows, PANEL].
inline void multiply_block(const Matrix& matrix, const char* inputs, int64_t rows, int64_t panel,
                           float (*totals)[PANEL]) {
  const Format& format = *matrix.format;
  const int64_t groups = matrix.groups() / matrix.slices;
  const int64_t tiles = divide_up(rows, format.tile_rows), stride = matrix.row_stride();
  const char* weights = matrix.weights + panel * matrix.panel_bytes();
  std::memset(totals, 0, matrix.slices * rows * sizeof *totals);
  for (int64_t slice = 0; slice < matrix.slices; slice++) {
    for (int64_t tile = 0; tile < tiles; tile++) {
      const Piece piece(rows, tiles, tile);
      format.multiply({inputs + piece.first * stride, stride, piece.size, weights, matrix.stripe_stride, groups,
                       totals + piece.first});
    }
    inputs += groups * format.input_bytes;
    weights += groups * format.weight_bytes;
    totals += rows;
  }
}

// Lets a thread fetch its first panel of a product with few rows, while it waits in the phases before that product.
inline void expect(Worker& worker, const Matrix& matrix) {
  const int64_t panel = Piece(matrix.panels(), worker.threads, worker.index).first;
  worker.expect(matrix.weights + panel * matrix.panel_bytes(), matrix.stripe_stride);
}

template <class MakeRow>
void prepare_row(Worker& worker, const Matrix& matrix, char* prepared, MakeRow make_row) {
  const Format& format = *matrix.format;
  const int64_t padded = matrix.groups() * format.group;
  if (format.prepare && int64_t(worker.own_row.size()) < padded) worker.own_row.resize(padded);
  float* row = format.prepare ? worker.own_row.data() : reinterpret_cast<float*>(prepared);
  make_row(row);
  std::fill(row + matrix.inputs, row + padded, 0.f);
  if (format.prepare) format.prepare(row, matrix.groups(), prepared);
}

// Multiplies `rows` rows by `matrix`, as phases of the worker's team.
//
// `make_row(r, to)` writes the inputs of row r as floats. `finish(r, sums)` is called for each panel of each row.
// The rows go in rounds of one block for each thread, so that the prepared inputs stay in the cache.
template <class MakeRow, class Finish>
void multiply(Worker& worker, const Matrix& matrix, int64_t rows, MakeRow make_row, Finish finish) {
  const int64_t rounds = divide_up(rows, BLOCK_ROWS * worker.threads);
  const int64_t panels = matrix.panels(), stride = matrix.row_stride();
  expect(worker, matrix);
  for (int64_t number = 0; number < rounds; number++) {
    const Piece round(rows, rounds, number);
    const int64_t batches = std::min(round.size, 8 * worker.threads);
    worker.share(batches, [&](int64_t job) {
      const Piece batch(round.size, batches, job);
      for (int64_t r = batch.first; r < batch.first + batch.size; r++)
        prepare_row(worker, matrix, worker.scratch + r * stride, [&](float* to) { make_row(round.first + r, to); });
    });

    const int64_t blocks = divide_up(round.size, BLOCK_ROWS);
    worker.share(blocks * panels, [&](int64_t job) {
      const Piece block(round.size, blocks, job / panels);
      const int64_t panel = job % panels, count = std::min<int64_t>(PANEL, matrix.outputs - panel * PANEL);
      alignas(64) float totals[MAX_SLICES * BLOCK_ROWS][PANEL];
      multiply_block(matrix, worker.scratch + block.first * stride, block.size, panel, totals);
      for (int64_t r = 0; r < block.size; r++)
        finish(round.first + block.first + r, Sums{panel * PANEL, count, totals[r], block.size * PANEL});
    });
  }
}
