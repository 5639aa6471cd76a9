// The one matrix product that all ops use. Its caller says where each row of inputs comes from and where the outputs
// go, so whatever comes before and after a product is fused with it.

#pragma once

#include "formats.h"
#include "team.h"

struct Matrix {
  const char* weights;
  const Format* format;
  int64_t outputs, inputs;
  int64_t groups = divide_up(inputs, format->group), panels = divide_up(outputs, PANEL);
  int64_t panel_bytes = format->stripe_bytes(groups);  // in one stripe
  int64_t stripe_stride = panels * panel_bytes;
};

// One of the tiles of a block of prepared rows.
struct RowTile {
  const Matrix& matrix;
  const char* inputs;
  int64_t first_row, rows;
  int64_t index, tiles;  // its place in the block

  // Multiplies these groups of the rows by a panel.
  //
  // A block's first tile would wait for the weights, and the others would leave memory idle. So each tile fetches its
  // share of the next panel.
  void multiply(int64_t panel, int64_t first_group, int64_t end_group, Totals totals) const {
    const char* weights = matrix.weights + panel * matrix.panel_bytes;
    const int64_t share = (index * matrix.panel_bytes + matrix.format->stripe_bytes(first_group)) / tiles;
    const char* next = weights + matrix.panel_bytes + share;
    const Upcoming next_panel = {next, matrix.stripe_stride, divide_up(STEP_BYTES, tiles)};
    const Upcoming upcoming = tiles > 1 ? next_panel : Upcoming::none(inputs);
    matrix.format->multiply({inputs, rows, weights, matrix.stripe_stride, first_group, end_group, totals, upcoming});
  }

  void multiply(int64_t panel, Totals totals) const { multiply(panel, 0, matrix.groups, totals); }
};

// Lets a thread fetch its first panel of a product with few rows, while it waits in the phases before that product.
inline void expect(Worker& worker, const Matrix& matrix, int64_t panels) {
  const int64_t panel = Piece(panels, worker.threads, worker.index).first;
  worker.expect(matrix.weights + panel * matrix.panel_bytes, matrix.stripe_stride);
}

// How many blocks to cut the rows into. The rows of a block share one read of the weights.
inline int64_t count_blocks(const Matrix& matrix, int64_t rows, int64_t threads) {
  constexpr int64_t CACHED_BYTES = 128 << 10;  // of prepared rows, which stay in the L2 cache
  constexpr int64_t ENOUGH_ROWS = 96;          // to make the time for reading the weights vanish
  const int64_t most_rows = std::max(CACHED_BYTES / (matrix.groups * matrix.format->input_bytes), ENOUGH_ROWS);
  const int64_t blocks = divide_up(rows, most_rows);
  // Where there are rows enough, each thread gets blocks of its own, and so reads little that another has written.
  return 2 * rows >= threads * ENOUGH_ROWS ? divide_up(blocks, threads) * threads : blocks;
}

// One phase of the worker's team: calls `run(tile, panel)` for each tile of the rows and each of the first `panels`.
// With `pieces`, those panels are cut into so many, and `run` gets the number of a piece instead.
//
// `make_row(r, to)` writes the inputs of row r as floats. Every thread prepares for itself the rows that it multiplies,
// since that is quicker than to pass them between cores. So `run` must not write what `make_row` reads.
// What a call of `make_row` wrote lasts until the thread's next call, which may be given the same memory.
template <class MakeRow, class Run>
void for_each_tile(Worker& worker, const Matrix& matrix, int64_t rows, int64_t panels, MakeRow make_row, Run run,
                   int64_t pieces = 0) {
  const int64_t parts = pieces ? pieces : panels;
  const Format& format = *matrix.format;
  const int64_t blocks = count_blocks(matrix, rows, worker.threads);
  const int64_t block_jobs = blocks >= 4 * worker.threads ? 1 : parts;
  const int64_t padded = matrix.groups * format.group, tile_bytes = format.tile_bytes(matrix.groups);
  thread_local Memory row_memory, tile_memory;
  float* const two_rows = row_memory.at_least<float>(2 * padded);
  const auto row = [=](int64_t r) { return two_rows + r % 2 * padded; };
  for (const int64_t r : {0, 1}) std::fill(row(r) + matrix.inputs, row(r) + padded, 0.f);

  int64_t prepared_block = -1;
  expect(worker, matrix, panels);
  worker.share(blocks * block_jobs, [&](int64_t job) {
    const Piece block(rows, blocks, job / block_jobs), own_parts(parts, block_jobs, job % block_jobs);
    const int64_t tiles = divide_up(block.size, format.tile_rows), height = divide_up(block.size, tiles);
    char* const prepared = tile_memory.at_least<char>(tiles * tile_bytes);
    if (prepared_block != job / block_jobs) {
      prepared_block = job / block_jobs;
      make_row(block.first, row(0));
      for (int64_t r = 0; r < block.size; r++) {
        // The next row is made first, since a short row is one chain of steps that wait for each other.
        if (r + 1 < block.size) make_row(block.first + r + 1, row(r + 1));
        format.prepare(row(r), matrix.groups, prepared + r / height * tile_bytes + r % height * format.input_bytes);
      }
    }
    for (int64_t part = own_parts.first; part < own_parts.end(); part++)
      for (int64_t tile = 0; tile < tiles; tile++) {
        const int64_t first = block.first + tile * height, count = std::min(height, block.end() - first);
        run(RowTile{matrix, prepared + tile * tile_bytes, first, count, tile, tiles}, part);
      }
  });
}

// A row's sums for one panel.
struct Sums {
  int64_t first_output, count;
  float* values;  // PANEL of them, of which the first `count` are real outputs

  Sums(int64_t panel, int64_t outputs, float* values)
      : first_output(panel * PANEL), count(std::min<int64_t>(PANEL, outputs - first_output)), values(values) {}

  // Adds the row `addends`, unless it is null.
  template <class T>
  void add(const T* addends) const {
    if (!addends) return;
    for_each_vector(count, [=, *this](int64_t i, auto read, auto) {
      store_floats(values + i, load_floats(values + i) + read(addends + first_output + i));
    });
  }

  template <class T>
  void write(T* row) const {
    convert(values, count, row + first_output);
  }
};

// Multiplies `rows` rows by `matrix`, and calls `finish(r, sums)` for each panel of each row.
template <class MakeRow, class Finish>
void multiply(Worker& worker, const Matrix& matrix, int64_t rows, MakeRow make_row, Finish finish) {
  for_each_tile(worker, matrix, rows, matrix.panels, make_row, [&](const RowTile& tile, int64_t panel) {
    alignas(64) Totals totals;
    tile.multiply(panel, totals);
    for (int64_t r = 0; r < tile.rows; r++) finish(tile.first_row + r, Sums(panel, matrix.outputs, totals[r]));
  });
}
